package blockyard.spark;

import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.spark.ShuffleDependency;
import org.apache.spark.SparkConf;
import org.apache.spark.shuffle.ShuffleHandle;

/** The plugin's manager, noting which writer Spark picks for each shuffle. */
public final class Observer extends BlockyardShuffleManager {
  /** A handle's class is the writer. Holding it also keeps Spark from removing the shuffle. */
  static final Queue<ShuffleHandle> HANDLES = new ConcurrentLinkedQueue<>();

  static volatile Observer latest;

  public Observer(SparkConf conf) {
    super(conf);
    latest = this;
  }

  @Override
  public <K, V, C> ShuffleHandle registerShuffle(int id, ShuffleDependency<K, V, C> dependency) {
    ShuffleHandle handle = super.registerShuffle(id, dependency);
    HANDLES.add(handle);
    return handle;
  }
}
