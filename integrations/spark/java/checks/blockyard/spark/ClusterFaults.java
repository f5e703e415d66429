package blockyard.spark;

import static blockyard.spark.Checks.check;
import static blockyard.spark.Checks.expect;
import static blockyard.spark.Checks.expectEqual;
import static blockyard.spark.Fixtures.expectEmptyStores;
import static blockyard.spark.Fixtures.expectWhole;
import static blockyard.spark.Fixtures.shuffleOf;

import java.io.File;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ForkJoinPool;
import java.util.concurrent.Future;
import org.apache.spark.FetchFailed;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.JavaPairRDD;

/** Damage and death on two executor processes, whose stores must have little memory. */
final class ClusterFaults {
  private static final int RECORDS = 2000;

  private ClusterFaults() {}

  static void damage(Cluster cluster) {
    check("a remote read of damage is recomputed", () -> readDamage(cluster));
  }

  static void kill(Cluster cluster) {
    check("a job survives a killed executor, whose store is swept", () -> killOne(cluster));
  }

  /** A file by which processes signal to each other. */
  private static File signal(String name) {
    return new File(Fixtures.LOCAL_DIRS[0], name + "-" + System.nanoTime());
  }

  private static void readDamage(Cluster cluster) throws Exception {
    JavaPairRDD<Integer, byte[]> shuffle = shuffleOf(cluster, 1, RECORDS);
    expectWhole(cluster, shuffle, RECORDS);
    Fixtures.damageTheLargeOutput();
    String owner = cluster.onEachExecutor(BlockyardShuffleManager::stats).entrySet().stream()
        .filter(it -> it.getValue().get("mapOutputs") == 1).findAny().orElseThrow().getKey();

    // With the owner's only core taken, the reader runs on the other executor.
    File taken = signal("taken");
    Future<?> blocker = cluster.spark.parallelize(List.of(0, 1), 2).foreachAsync(task -> {
      if (SparkEnv.get().executorId().equals(owner) && taken.createNewFile()) {
        Cluster.await("the reader is done", () -> !taken.exists());
      } else {
        Cluster.await("the owner is busy", taken::exists);
      }
    });
    Cluster.await("the owner is busy", taken::exists);
    Tally tally;
    try {
      tally = expectWhole(cluster, shuffle, RECORDS);
    } finally {
      expect(taken.delete(), "the signal is gone");
    }
    blocker.get();

    FetchFailed failure = Fixtures.fetchFailure(tally);
    expectEqual(owner, failure.bmAddress().executorId());
    expect(!tally.failures.get(0).taskInfo().executorId().equals(owner), "the read was local");
    expect(failure.message().contains("checksum"), failure.message());
    cluster.removeShuffles();
    expectEmptyStores(cluster);
  }

  private static void killOne(Cluster cluster) throws Exception {
    Map<String, Long> processes = cluster.onEachExecutor(() -> ProcessHandle.current().pid());
    long victim = processes.values().iterator().next();
    List<File> markers = Fixtures.storeMarkers();
    int[] records = {300, 300, 0, RECORDS, 300, 300};
    JavaPairRDD<Integer, byte[]> shuffle = shuffleOf(cluster, 8, records);

    // The victim stalls at its first reduced record, so it dies mid-job with map output to serve.
    File reading = signal("reading");
    JavaPairRDD<Integer, byte[]> stalled = shuffle.mapValues(value -> {
      if (ProcessHandle.current().pid() == victim && reading.createNewFile()) {
        Thread.sleep(Long.MAX_VALUE);
      }
      return value;
    });
    Future<?> killer = ForkJoinPool.commonPool().submit(() -> {
      Cluster.await("the victim is reading", reading::exists);
      return ProcessHandle.of(victim).orElseThrow().destroyForcibly();
    });
    Tally tally = expectWhole(cluster, stalled, records);
    expectEqual(true, killer.get());
    expect(tally.mapTasks > records.length, "no map output was recomputed");

    // The worker starts another executor, which sweeps when it opens its store.
    cluster.stats();
    cluster.removeShuffles();
    expectEmptyStores(cluster);
    markers.retainAll(Fixtures.storeMarkers());
    expectEqual(Fixtures.LOCAL_DIRS.length, markers.size());
  }
}
