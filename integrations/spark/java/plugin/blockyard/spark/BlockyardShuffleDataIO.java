package blockyard.spark;

import java.io.IOException;
import java.util.Map;
import java.util.Optional;
import java.util.function.LongConsumer;
import org.apache.spark.SparkConf;
import org.apache.spark.TaskContext;
import org.apache.spark.shuffle.api.ShuffleDataIO;
import org.apache.spark.shuffle.api.ShuffleDriverComponents;
import org.apache.spark.shuffle.api.ShuffleExecutorComponents;
import org.apache.spark.shuffle.api.SingleSpillShuffleMapOutputWriter;
import org.apache.spark.shuffle.sort.io.LocalDiskShuffleDriverComponents;
import org.apache.spark.util.TaskCompletionListener;

/** Where Spark's own shuffle writers send their output. The shuffle manager installs it. */
public final class BlockyardShuffleDataIO implements ShuffleDataIO {
  private final Resolver resolver = BlockyardShuffleManager.current();

  /** Spark calls this by reflection. */
  public BlockyardShuffleDataIO(SparkConf conf) {}

  /** Spark's own: it only tells the executors which shuffles to remove. */
  @Override
  public ShuffleDriverComponents driver() {
    return new LocalDiskShuffleDriverComponents();
  }

  @Override
  public ShuffleExecutorComponents executor() {
    return new Writers();
  }

  private final class Writers implements ShuffleExecutorComponents {
    @Override
    public void initializeExecutor(String appId, String executorId, Map<String, String> extra) {}

    @Override
    public OutputWriter createMapOutputWriter(int shuffleId, long mapId, int partitions)
        throws IOException {
      TaskContext task = TaskContext.get();
      MapTask map = new MapTask(shuffleId, mapId, task.partitionId(), partitions);
      OutputWriter writer = new OutputWriter(resolver.store(), map, writeTimeOf(task));
      // Spark's sort writer never aborts, and the other two do not after an Error.
      task.addTaskCompletionListener((TaskCompletionListener) ended -> writer.close());
      return writer;
    }

    @Override
    public Optional<SingleSpillShuffleMapOutputWriter> createSingleFileMapOutputWriter(
        int shuffleId, long mapId) throws IOException {
      TaskContext task = TaskContext.get();
      return Optional.of(new SpillWriter(resolver.store(),
          partitions -> new MapTask(shuffleId, mapId, task.partitionId(), partitions),
          writeTimeOf(task)));
    }

    private LongConsumer writeTimeOf(TaskContext task) {
      return task.taskMetrics().shuffleWriteMetrics()::incWriteTime;
    }
  }
}
