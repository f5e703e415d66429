package blockyard.spark;

import java.io.Serializable;
import java.util.Collections;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.Callable;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.spark.MapOutputTrackerMaster;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.sql.SparkSession;
import scala.Tuple2;

/** A Spark on this machine, for the example, the tests and the benchmark. */
final class Cluster implements AutoCloseable {
  /** Code to run on an executor. */
  interface Probe<T> extends Callable<T>, Serializable {}

  private static final long PATIENCE_SECONDS = 60;

  final SparkSession sql;
  final JavaSparkContext spark;

  /** How many there are, at least. */
  private final int executors;

  /** Returns once every executor has run a task. */
  Cluster(SparkConf conf) throws Exception {
    sql = SparkSession.builder().config(conf).getOrCreate();
    spark = new JavaSparkContext(sql.sparkContext());
    boolean isDynamic = conf.getBoolean("spark.dynamicAllocation.enabled", false);
    executors = spark.isLocal() || isDynamic ? 1 : 2;
    onEachExecutor(() -> true);
  }

  /** Waits for something that is bound to happen. */
  static void await(String what, Callable<Boolean> condition) throws Exception {
    long start = System.nanoTime();
    while (!condition.call()) {
      if (System.nanoTime() - start > TimeUnit.SECONDS.toNanos(PATIENCE_SECONDS)) {
        throw new TimeoutException("gave up waiting until " + what);
      }
      Thread.sleep(20);
    }
  }

  /** Runs a probe at least once on each executor, and gives its results by executor id. */
  <T> Map<String, T> onEachExecutor(Probe<T> probe) throws Exception {
    Map<String, T> results = new TreeMap<>();
    await("every executor has run a task", () -> {
      spark.parallelize(Collections.nCopies(executors, 0), executors)
          .map(task -> new Tuple2<>(SparkEnv.get().executorId(), probe.call()))
          .collect()
          .forEach(result -> results.put(result._1(), result._2()));
      return results.size() >= executors;
    });
    return results;
  }

  /** The figures of all the stores, added up. */
  Map<String, Long> stats() throws Exception {
    Map<String, Long> total = new TreeMap<>();
    for (Map<String, Long> stats : onEachExecutor(BlockyardShuffleManager::stats).values()) {
      stats.forEach((name, figure) -> total.merge(name, figure, Long::sum));
    }
    return total;
  }

  /** Runs jobs, and adds up what their tasks reported. */
  Tally tally(Callable<?> jobs) throws Exception {
    Tally tally = new Tally();
    spark.sc().listenerBus().waitUntilEmpty();
    spark.sc().addSparkListener(tally);
    try {
      jobs.call();
      spark.sc().listenerBus().waitUntilEmpty();
      return tally;
    } finally {
      spark.sc().removeSparkListener(tally);
    }
  }

  /** Does now what Spark's cleaner does once a shuffle has been garbage collected. */
  void removeShuffles() throws Exception {
    // After a fetch failure, the driver forgets that executor until its next heartbeat.
    await("the driver knows every executor",
        () -> spark.isLocal() || spark.sc().getExecutorMemoryStatus().size() == 1 + executors);
    MapOutputTrackerMaster tracker = (MapOutputTrackerMaster) spark.env().mapOutputTracker();
    for (var ids = tracker.shuffleStatuses().keys().toList().iterator(); ids.hasNext(); ) {
      spark.sc().cleaner().get().doCleanupShuffle((Integer) ids.next(), true);
    }
  }

  @Override
  public void close() {
    sql.stop();
  }
}
