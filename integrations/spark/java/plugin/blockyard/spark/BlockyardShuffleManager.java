package blockyard.spark;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.spark.ShuffleDependency;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.serializer.JavaSerializer;
import org.apache.spark.shuffle.BaseShuffleHandle;
import org.apache.spark.shuffle.IndexShuffleBlockResolver;
import org.apache.spark.shuffle.ShuffleHandle;
import org.apache.spark.shuffle.ShuffleManager;
import org.apache.spark.shuffle.ShuffleWriteMetricsReporter;
import org.apache.spark.shuffle.ShuffleWriter;
import org.apache.spark.shuffle.sort.BypassMergeSortShuffleHandle;
import org.apache.spark.shuffle.sort.SerializedShuffleHandle;
import org.apache.spark.shuffle.sort.SortShuffleManager;
import org.apache.spark.util.TaskCompletionListener;

/**
 * Spark's sort-based shuffle, with map output in a blockyard engine in each executor. Name this
 * class in {@code spark.shuffle.manager}.
 */
public class BlockyardShuffleManager extends SortShuffleManager {
  private final Resolver resolver;

  /** Made in the first map task, since a codec may come from a jar that the job adds. */
  private volatile Encoding encoding;

  /** The map ids of each shuffle written here, until the shuffle is removed. */
  private final Map<Integer, Set<Long>> shuffles = new ConcurrentHashMap<>();

  /** Throws {@link IllegalArgumentException}, naming it, for a setting that cannot work. */
  public BlockyardShuffleManager(SparkConf conf) {
    super(Compatibility.enforce(conf));
    resolver = Resolver.create(conf);
  }

  /** The figures of this executor's store, by the names that they have among Spark's metrics. */
  public static Map<String, Long> stats() throws IOException {
    return current().store().stats();
  }

  /** The resolver of this JVM's Spark. */
  static Resolver current() {
    ShuffleManager manager = SparkEnv.get().shuffleManager();
    if (!(manager instanceof BlockyardShuffleManager)) {
      throw new IllegalArgumentException(
          "spark.shuffle.manager must be " + BlockyardShuffleManager.class.getName());
    }
    return ((BlockyardShuffleManager) manager).resolver;
  }

  @Override
  public IndexShuffleBlockResolver shuffleBlockResolver() {
    return resolver;
  }

  @Override
  public <K, V> ShuffleWriter<K, V> getWriter(
      ShuffleHandle handle, long mapId, TaskContext task, ShuffleWriteMetricsReporter metrics) {
    int shuffleId = handle.shuffleId();
    Set<Long> maps = shuffles.computeIfAbsent(shuffleId, id -> ConcurrentHashMap.newKeySet());
    maps.add(mapId);
    // A straggler can commit after its shuffle's removal, which Spark will not ask for again.
    task.addTaskCompletionListener((TaskCompletionListener) ended -> {
      if (shuffles.get(shuffleId) != maps) {
        resolver.removeDataByMap(shuffleId, mapId);
      }
    });
    @SuppressWarnings("unchecked")
    ShuffleDependency<K, V, ?> shuffle = ((BaseShuffleHandle<K, V, ?>) handle).dependency();
    if (encoding == null) {
      encoding = new Encoding(SparkEnv.get().conf());
    }
    if (!canBuffer(handle, shuffle)) {
      return super.getWriter(handle, mapId, task, metrics);
    }
    try {
      return new BufferingWriter<>(resolver.store(), encoding, shuffle, mapId, task, metrics);
    } catch (IOException e) {
      throw new UncheckedIOException(e.getMessage(), e);
    }
  }

  /** Spark's sort writer stays to combine records, and where many streams might fill the heap. */
  private boolean canBuffer(ShuffleHandle handle, ShuffleDependency<?, ?, ?> shuffle) {
    return (handle instanceof BypassMergeSortShuffleHandle
            || handle instanceof SerializedShuffleHandle
            || shuffle.serializer().getClass() == JavaSerializer.class)
        && !shuffle.mapSideCombine()
        && shuffle.partitioner().numPartitions() <= PartitionBuffers.MAX_PARTITIONS
        && encoding.allowsFrames();
  }

  @Override
  public boolean unregisterShuffle(int shuffleId) {
    Set<Long> maps = shuffles.remove(shuffleId);
    if (maps != null) {
      maps.forEach(mapId -> resolver.removeDataByMap(shuffleId, mapId));
    }
    return super.unregisterShuffle(shuffleId);
  }
}
