package blockyard.spark;

import static blockyard.spark.Checks.check;
import static blockyard.spark.Checks.expectEqual;
import static blockyard.spark.Fixtures.expectWhole;
import static blockyard.spark.Fixtures.shuffleOf;

import java.util.List;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaPairRDD;

/** Dynamic allocation with shuffle tracking, on a worker that gives its executor all five cores. */
final class AllocationChecks {
  private static final int[] RECORDS = {300, 0, 2000};

  private AllocationChecks() {}

  static void run() throws Exception {
    try (Cluster cluster = new Cluster(conf())) {
      check("an executor's shards follow the cores that its worker gave it",
          () -> expectEqual(2L, cluster.stats().get("shards")));
      check("an idle executor stays while it has map output, and then goes", () -> {
        JavaPairRDD<Integer, byte[]> shuffle = shuffleOf(cluster, 3, RECORDS);
        expectWhole(cluster, shuffle, RECORDS);
        // Three times what it takes to lose an executor that has none.
        Thread.sleep(3000);
        expectMapTasks(0, expectWhole(cluster, shuffle, RECORDS));
        cluster.removeShuffles();
        awaitNoExecutor(cluster);
      });
    }
    String timeout = "spark.dynamicAllocation.shuffleTracking.timeout";
    try (Cluster cluster = new Cluster(conf().set(timeout, "1s"))) {
      check("output that goes with its executor at the tracking timeout is recomputed", () -> {
        JavaPairRDD<Integer, byte[]> shuffle = shuffleOf(cluster, 3, RECORDS);
        expectWhole(cluster, shuffle, RECORDS);
        awaitNoExecutor(cluster);
        expectMapTasks(RECORDS.length, expectWhole(cluster, shuffle, RECORDS));
      });
    }
  }

  private static SparkConf conf() {
    return Fixtures.plugin("spark.master=local-cluster[1,5,1024]",
        "spark.dynamicAllocation.enabled=true",
        "spark.dynamicAllocation.shuffleTracking.enabled=true",
        "spark.dynamicAllocation.executorIdleTimeout=1s");
  }

  private static void expectMapTasks(long count, Tally tally) {
    expectEqual(List.of(), tally.failures);
    expectEqual(count, tally.mapTasks);
  }

  private static void awaitNoExecutor(Cluster cluster) throws Exception {
    Cluster.await("the executor has gone, and its store with it", () ->
        cluster.spark.sc().getExecutorMemoryStatus().size() == 1
            && Fixtures.storeMarkers().isEmpty());
  }
}
