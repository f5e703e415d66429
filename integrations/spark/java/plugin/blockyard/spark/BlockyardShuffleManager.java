package blockyard.spark;

import java.io.IOException;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.shuffle.IndexShuffleBlockResolver;
import org.apache.spark.shuffle.ShuffleHandle;
import org.apache.spark.shuffle.ShuffleManager;
import org.apache.spark.shuffle.ShuffleWriteMetricsReporter;
import org.apache.spark.shuffle.ShuffleWriter;
import org.apache.spark.shuffle.sort.SortShuffleManager;
import org.apache.spark.util.TaskCompletionListener;

/**
 * Spark's sort-based shuffle, with map output in a blockyard engine in each executor. Name this
 * class in {@code spark.shuffle.manager}.
 */
public class BlockyardShuffleManager extends SortShuffleManager {
  private final Resolver resolver;

  /** A token for each shuffle written here, which lasts until the shuffle is removed. */
  private final Map<Integer, Object> shuffles = new ConcurrentHashMap<>();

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
    Object token = shuffles.computeIfAbsent(shuffleId, id -> new Object());
    // A straggler can commit after its shuffle's removal, which Spark will not ask for again.
    task.addTaskCompletionListener((TaskCompletionListener) ended -> {
      if (shuffles.get(shuffleId) != token) {
        resolver.removeDataByMap(shuffleId, mapId);
      }
    });
    return super.getWriter(handle, mapId, task, metrics);
  }

  @Override
  public boolean unregisterShuffle(int shuffleId) {
    shuffles.remove(shuffleId);
    return super.unregisterShuffle(shuffleId);
  }
}
