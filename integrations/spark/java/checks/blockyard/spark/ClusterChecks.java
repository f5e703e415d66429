package blockyard.spark;

import static blockyard.spark.Checks.check;
import static blockyard.spark.Checks.expect;
import static blockyard.spark.Checks.expectEqual;
import static blockyard.spark.Fixtures.expectEmptyStores;
import static blockyard.spark.Fixtures.localFiles;

import blockyard.spark.Scenario.Shape;
import blockyard.spark.Scenario.Writer;
import java.io.File;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.stream.Collectors;
import org.apache.spark.SparkConf;

/** Jobs on two executor processes, against the results of stock Spark. */
final class ClusterChecks {
  private final Map<Scenario, Map<String, String>> stockResults = new HashMap<>();

  private ClusterChecks() {}

  static void run(boolean full) throws Exception {
    ClusterChecks checks = new ClusterChecks();
    List<Scenario> scenarios = full ? Scenario.all(Shape.values()) : Scenario.all(Shape.SPARSE);
    List<Scenario> some = scenarios.stream()
        .filter(it -> it.adaptive && it.shape == (full ? Shape.DENSE : Shape.SPARSE))
        .collect(Collectors.toList());
    check("stock Spark gives its results, and writes shuffle files",
        () -> checks.runStock(scenarios, full));

    try (Cluster cluster = start("spark.blockyard.memory=1m", "spark.blockyard.shards=2")) {
      checks.compare(cluster, scenarios, "", true);
      ClusterFaults.run(cluster);
    }
    try (Cluster cluster = start("spark.io.encryption.enabled=true", "spark.authenticate=true",
        "spark.authenticate.secret=test", "spark.network.crypto.enabled=true",
        "spark.io.compression.codec=zstd", "spark.network.maxRemoteBlockSizeFetchToMem=100k")) {
      checks.compare(cluster, some, ", encrypted and fetched to disk", false);
    }
    if (full) {
      try (Cluster cluster = start("spark.shuffle.compress=false", "spark.blockyard.memory=0",
          "spark.blockyard.io=blocking", "spark.blockyard.directIo=true",
          "spark.shuffle.useOldFetchProtocol=true", "spark.shuffle.checksum.enabled=false")) {
        checks.compare(cluster, some, ", uncompressed from disk by the old protocol", false);
        ClusterFaults.run(cluster);
      }
    }
    check("executors that exit delete their stores",
        () -> Cluster.await("the folders are gone", () -> Fixtures.storeMarkers().isEmpty()));
  }

  private static Cluster start(String... settings) throws Exception {
    // The unsafe writer takes another path when it has spills to merge.
    return new Cluster(Fixtures.plugin(settings)
        .set("spark.shuffle.spill.numElementsForceSpillThreshold", "4000"));
  }

  private void runStock(List<Scenario> scenarios, boolean onCluster) throws Exception {
    SparkConf conf = Fixtures.stock("spark.cleaner.referenceTracking=false");
    try (Cluster cluster = new Cluster(onCluster ? conf : conf.setMaster("local[2]"))) {
      for (Scenario scenario : scenarios) {
        Map<String, String> results = scenario.run(cluster.sql);
        results.values().forEach(result ->
            expectEqual(scenario.shape == Shape.EMPTY, result.startsWith("0 rows")));
        stockResults.put(scenario, results);
      }
      expect(!localFiles("shuffle_.*\\.data").isEmpty(), "the search for files finds none");
    }
    // Stock executors can exit before they have deleted all of theirs.
    localFiles("shuffle_.*").forEach(File::delete);
  }

  /** Spark does not fetch in batches with encryption, or by the old protocol. */
  private void compare(Cluster cluster, List<Scenario> scenarios, String note, boolean batches) {
    for (Scenario scenario : scenarios) {
      check("same results as stock: " + scenario + note, () -> {
        Observer.HANDLES.clear();
        Map<String, Long> before = cluster.stats();
        Tally tally = cluster.tally(() -> {
          expectEqual(stockResults.get(scenario), scenario.run(cluster.sql));
          return null;
        });
        expectEqual(List.of(), localFiles("shuffle_.*"));
        if (scenario.shape != Shape.EMPTY) {
          expectEqual(List.of(), tally.failures);
          expectWriter(scenario.writer);
          Map<String, Long> change = new TreeMap<>(cluster.stats());
          change.replaceAll((name, figure) -> figure - before.get(name));
          expectAccounted(tally, change, scenario.writer.partitions);
          expectEqual(batches && scenario.adaptive, change.get("batchFetches") > 0);
        } else {
          // Adaptive execution returns without waiting for the other side of an empty join.
          Cluster.await("no job runs",
              () -> cluster.spark.statusTracker().getActiveJobIds().length == 0);
        }
        cluster.removeShuffles();
        expectEmptyStores(cluster);
      });
    }
  }

  private static void expectWriter(Writer writer) {
    Set<String> handles = Observer.HANDLES.stream()
        .map(handle -> handle.getClass().getSimpleName()).collect(Collectors.toSet());
    expectEqual(
        writer == Writer.SORT ? Set.of(writer.handle, Writer.UNSAFE.handle) : Set.of(writer.handle),
        handles);
  }

  private static void expectAccounted(Tally tally, Map<String, Long> stats, int partitions) {
    String figures = String.format("Spark wrote %d, read %d and fetched %d; the stores have %s",
        tally.bytesWritten, tally.localBytesRead, tally.remoteBytesRead, stats);
    expectEqual(tally.mapTasks, stats.get("mapOutputs"));
    long extra = stats.get("memoryBytes") + stats.get("diskBytes") - tally.bytesWritten;
    expect(extra > 0 && extra <= tally.mapTasks * (16 * partitions + 8), figures);
    expect(tally.localBytesRead > 0 && tally.remoteBytesRead > 0, figures);
    // Spark counts a local block even where a join has no need to read it.
    long servedLocally = stats.get("bytesRead") - tally.remoteBytesRead;
    expect(servedLocally > 0 && servedLocally <= tally.localBytesRead, figures);
  }
}
