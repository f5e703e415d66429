package blockyard.spark;

import static blockyard.spark.Checks.check;
import static blockyard.spark.Checks.expect;
import static blockyard.spark.Checks.expectEqual;
import static blockyard.spark.Fixtures.expectEmptyStores;
import static blockyard.spark.Fixtures.localFiles;

import blockyard.spark.Scenario.Shape;
import blockyard.spark.Scenario.Writer;
import java.io.File;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.function.Consumer;
import java.util.stream.Collectors;
import org.apache.spark.SparkConf;
import org.apache.spark.package$;

/** Jobs on two executor processes, against the results of stock Spark. */
final class ClusterChecks {
  private final Map<Scenario, Map<String, String>> stockResults = new HashMap<>();
  private final boolean full;

  /** One for each writer. */
  private final List<Scenario> some;

  ClusterChecks(boolean full) {
    this.full = full;
    some = Scenario.all(full ? Shape.DENSE : Shape.SPARSE).stream().filter(it -> it.adaptive)
        .collect(Collectors.toList());
  }

  void plain() throws Exception {
    withCluster(some, cluster -> {
      compare(cluster, some, "", true);
      ClusterFaults.damage(cluster);
      ClusterFaults.kill(cluster);
    }, "spark.blockyard.shards=2");
  }

  void everyScenario(Shape shape) throws Exception {
    List<Scenario> all = Scenario.all(shape);
    withCluster(all, cluster -> compare(cluster, all, "", true));
  }

  /** Spark 3.5 has no TLS between executors, and so gets Spark's own cipher there. */
  void encrypted() throws Exception {
    List<String> settings = new ArrayList<>(List.of("spark.io.encryption.enabled=true",
        "spark.authenticate=true", "spark.authenticate.secret=test",
        "spark.network.maxRemoteBlockSizeFetchToMem=100k"));
    boolean hasTls = !package$.MODULE$.SPARK_VERSION().startsWith("3.");
    settings.addAll(hasTls ? Tls.settings() : List.of("spark.network.crypto.enabled=true"));
    // The last scenario uses two of the writers.
    List<Scenario> chosen = full ? some : some.subList(some.size() - 1, some.size());
    withCluster(chosen, cluster -> {
      if (hasTls) {
        check("executors serve blocks over TLS", () -> Tls.expectOn(cluster));
      }
      compare(cluster, chosen, ", encrypted and fetched to disk", false);
      ClusterFaults.damage(cluster);
    }, settings.toArray(new String[0]));
  }

  void uncompressed() throws Exception {
    withCluster(some, cluster -> {
      compare(cluster, some, ", uncompressed from disk by the old protocol", false);
      ClusterFaults.damage(cluster);
      ClusterFaults.kill(cluster);
    }, "spark.shuffle.compress=false", "spark.blockyard.memory=0",
        "spark.blockyard.io=blocking", "spark.blockyard.directIo=true",
        "spark.shuffle.useOldFetchProtocol=true", "spark.shuffle.checksum.enabled=false");
  }

  /** Gets stock Spark's results for these scenarios, and then runs checks on the plugin. */
  private void withCluster(List<Scenario> chosen, Consumer<Cluster> checks, String... settings)
      throws Exception {
    if (!stockResults.keySet().containsAll(chosen)) {
      check("stock Spark gives its results, and writes shuffle files", () -> runStock(chosen));
    }
    try (Cluster cluster = start(settings)) {
      checks.accept(cluster);
    }
    check("executors that exit delete their stores",
        () -> Cluster.await("the folders are gone", () -> Fixtures.storeMarkers().isEmpty()));
  }

  private static Cluster start(String... settings) throws Exception {
    // The unsafe writer takes another path when it has spills to merge.
    return new Cluster(Fixtures.plugin(settings).setIfMissing("spark.blockyard.memory", "1m")
        .set("spark.shuffle.spill.numElementsForceSpillThreshold", "4000"));
  }

  private void runStock(List<Scenario> chosen) throws Exception {
    SparkConf conf = Fixtures.stock("spark.cleaner.referenceTracking=false");
    try (Cluster cluster = new Cluster(full ? conf : conf.setMaster("local[2]"))) {
      for (Scenario scenario : chosen) {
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
  private void compare(Cluster cluster, List<Scenario> chosen, String note, boolean batches) {
    for (Scenario scenario : chosen) {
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
          expectEqual(!cluster.spark.getConf().contains("spark.io.encryption.enabled"),
              change.get("bufferedOutputs") > 0);
          // Whether a query that feeds an RDD fetches in batches depends on Spark's version.
          if (scenario.writer != Writer.SORT) {
            expectEqual(batches && scenario.adaptive, change.get("batchFetches") > 0);
          }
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
