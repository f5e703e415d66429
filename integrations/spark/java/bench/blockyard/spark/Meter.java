package blockyard.spark;

import org.apache.spark.SparkConf;
import org.apache.spark.sql.SparkSession;

/** What the benchmark's Python driver needs of its JVM, in which Spark is already running. */
public final class Meter {
  private final Cluster cluster;
  private Tally tally;

  /** Returns once every executor has run a task. */
  public Meter() throws Exception {
    cluster = new Cluster(new SparkConf(false));
  }

  /** Runs a {@link Workload}. */
  public static long run(String name) {
    return Workload.valueOf(name).run(SparkSession.active());
  }

  public void start() throws Exception {
    cluster.spark.sc().listenerBus().waitUntilEmpty();
    tally = new Tally();
    cluster.spark.sc().addSparkListener(tally);
  }

  /** Removes the shuffles since the start, and returns their map outputs and bytes. */
  public long[] stop() throws Exception {
    cluster.spark.sc().listenerBus().waitUntilEmpty();
    cluster.spark.sc().removeSparkListener(tally);
    if (!tally.failures.isEmpty()) {
      throw new IllegalStateException("a task failed: " + tally.failures.get(0).reason());
    }
    cluster.removeShuffles();
    return new long[] {tally.mapTasks, tally.bytesWritten};
  }
}
