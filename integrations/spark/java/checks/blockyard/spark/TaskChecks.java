package blockyard.spark;

import static blockyard.spark.Checks.check;
import static blockyard.spark.Checks.expect;
import static blockyard.spark.Checks.expectEqual;
import static blockyard.spark.Checks.expectFailure;
import static blockyard.spark.Fixtures.BYPASS_UP_TO;
import static blockyard.spark.Fixtures.expectEmptyStores;
import static blockyard.spark.Fixtures.expectWhole;
import static blockyard.spark.Fixtures.shuffleOf;

import java.io.IOException;
import java.io.InputStream;
import java.io.ObjectOutputStream;
import java.io.Serializable;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicReference;
import java.util.stream.IntStream;
import java.util.zip.Adler32;
import org.apache.spark.FetchFailed;
import org.apache.spark.HashPartitioner;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkException;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaPairRDD;
import org.apache.spark.network.shuffle.checksum.Cause;
import org.apache.spark.storage.BlockManager;
import org.apache.spark.storage.ShuffleBlockId;
import scala.Tuple2;

/** Tasks that fail, are killed or read damage. Spark runs in this JVM, so a check can step in. */
final class TaskChecks {
  /** What the next map task of {@link #interruptedShuffle} does before its last record. */
  private static final AtomicReference<Checks.Step> MID_WRITE = new AtomicReference<>();

  private static final int RECORDS = 2000;

  private TaskChecks() {}

  static void run() throws Exception {
    try (Cluster cluster = new Cluster(conf())) {
      check("a task that fails mid-write is retried, and leaves nothing", () -> retry(cluster));
      check("a task that is killed mid-write leaves nothing", () -> kill(cluster));
      check("Spark's corruption diagnosis finds its checksums", () -> diagnosis(cluster));
      check("a shuffle that is garbage collected is freed", () -> collection(cluster));
      // Last, because Spark in local mode removes no more shuffles after a fetch failure.
      check("output that is committed after its shuffle's removal is freed", () -> late(cluster));
    }
    for (List<String> settings : List.of(
        List.of("spark.shuffle.compress=true", "spark.shuffle.detectCorrupt.useExtraMemory=true"),
        List.of("spark.shuffle.compress=false", "spark.shuffle.useOldFetchProtocol=true"),
        // The unsafe writer, whose file the store takes over.
        List.of("spark.shuffle.detectCorrupt=false", "spark.io.encryption.enabled=true",
            "spark.serializer=org.apache.spark.serializer.KryoSerializer",
            "spark.shuffle.sort.bypassMergeThreshold=0"))) {
      check("a local read of damage is recomputed, with " + settings, () -> damage(settings));
    }
    check("stopping Spark deletes the stores",
        () -> expectEqual(List.of(), Fixtures.storeMarkers()));
  }

  private static SparkConf conf(String... settings) {
    return Fixtures.plugin(settings).setMaster("local[2,2]");
  }

  private static final class Value implements Serializable {
    private static final long serialVersionUID = 1;

    private final transient boolean interrupts;
    private final byte[] bytes;

    Value(int key) {
      interrupts = key == RECORDS - 1;
      bytes = Fixtures.noise(key, 4096);
    }

    private void writeObject(ObjectOutputStream out) throws IOException {
      Checks.Step step = interrupts ? MID_WRITE.getAndSet(null) : null;
      try {
        if (step != null) {
          step.run();
        }
      } catch (Exception e) {
        throw new IOException(e);
      }
      out.defaultWriteObject();
    }
  }

  /** For the sort writer, which serializes as it writes, and never aborts. */
  private static JavaPairRDD<Integer, byte[]> interruptedShuffle(
      Cluster cluster, Checks.Step step) {
    MID_WRITE.set(step);
    // These are too many partitions for the plugin's writer. The last key is written last.
    return cluster.spark.parallelize(List.of(0), 1)
        .flatMapToPair(task ->
            IntStream.range(0, RECORDS).mapToObj(n -> new Tuple2<>(n, new Value(n))).iterator())
        .partitionBy(new HashPartitioner(RECORDS))
        .mapValues(value -> value.bytes).coalesce(1);
  }

  private static void retry(Cluster cluster) throws Exception {
    Tally tally = expectWhole(cluster, interruptedShuffle(cluster, () -> {
      throw new IOException("as the test asked");
    }), RECORDS);
    expectEqual(1, tally.failures.size());
    expectEqual(1L, cluster.stats().get("mapOutputs"));
    cluster.removeShuffles();
    expectEmptyStores(cluster);
  }

  private static void kill(Cluster cluster) throws Exception {
    CompletableFuture<Map<String, Long>> midWrite = new CompletableFuture<>();
    cluster.spark.setJobGroup("doomed", "", true);
    expectFailure(SparkException.class, "cancelled", interruptedShuffle(cluster, () -> {
      midWrite.complete(BlockyardShuffleManager.stats());
      cluster.spark.cancelJobGroup("doomed");
      Thread.sleep(Long.MAX_VALUE);
    })::count);
    cluster.spark.clearJobGroup();
    expect(midWrite.get().get("memoryUsed") >= 4 * Fixtures.MIB, "it held " + midWrite.get());
    Cluster.await("the task ends", () -> cluster.stats().get("openWriters") == 0);
    expectEmptyStores(cluster);
  }

  private static void late(Cluster cluster) throws Exception {
    Observer.HANDLES.clear();
    Checks.Step removal =
        () -> Observer.latest.unregisterShuffle(Observer.HANDLES.peek().shuffleId());
    Tally tally = expectWhole(cluster, interruptedShuffle(cluster, removal), RECORDS);
    expect(Fixtures.fetchFailure(tally).message().contains("has no shuffle_"), "it was kept");
    expectEqual(1L, cluster.stats().get("mapOutputs"));
  }

  private static void diagnosis(Cluster cluster) throws Exception {
    Observer.HANDLES.clear();
    long mapId = cluster.spark.parallelize(List.of(0), 1)
        .map(task -> TaskContext.get().taskAttemptId()).collect().get(0) + 1;
    expectWhole(cluster, shuffleOf(cluster, 3, 30), 30);
    ShuffleBlockId block = new ShuffleBlockId(Observer.HANDLES.peek().shuffleId(), mapId, 1);
    BlockManager blocks = cluster.spark.env().blockManager();
    Adler32 checksum = new Adler32();
    try (InputStream in = blocks.getLocalBlockData(block).createInputStream()) {
      checksum.update(in.readAllBytes());
    }
    expectEqual(Cause.CHECKSUM_VERIFY_PASS,
        blocks.diagnoseShuffleBlockCorruption(block, checksum.getValue(), "ADLER32"));
    expectEqual(Cause.NETWORK_ISSUE,
        blocks.diagnoseShuffleBlockCorruption(block, checksum.getValue() + 1, "ADLER32"));
    cluster.removeShuffles();
    expectEqual(List.of(), Fixtures.localFiles("shuffle_.*"));
  }

  private static void collection(Cluster cluster) throws Exception {
    expectWhole(cluster, shuffleOf(cluster, BYPASS_UP_TO, 10, 20), 10, 20);
    var gauges = cluster.spark.env().metricsSystem().getSourcesByName("blockyard").head()
        .metricRegistry().getGauges();
    expectEqual(2L, gauges.get("mapOutputs").getValue());
    Observer.HANDLES.clear();
    Cluster.await("the shuffle is removed", () -> {
      System.gc();
      return cluster.stats().get("mapOutputs") == 0;
    });
    expectEmptyStores(cluster);
  }

  private static void damage(List<String> settings) throws Exception {
    SparkConf conf = conf(settings.toArray(new String[0])).set("spark.blockyard.memory", "1m");
    try (Cluster cluster = new Cluster(conf)) {
      JavaPairRDD<Integer, byte[]> shuffle = shuffleOf(cluster, 1, 10, RECORDS);
      expectWhole(cluster, shuffle, 10, RECORDS);
      Fixtures.damageTheLargeOutput();
      FetchFailed failure = Fixtures.fetchFailure(expectWhole(cluster, shuffle, 10, RECORDS));
      expect(failure.mapIndex() == 1 && failure.message().contains("checksum"), "" + failure);
    }
  }
}
