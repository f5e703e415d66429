package blockyard.spark;

import static blockyard.spark.Checks.check;
import static blockyard.spark.Checks.expect;
import static blockyard.spark.Checks.expectEqual;
import static blockyard.spark.Fixtures.MIB;
import static blockyard.spark.Fixtures.expectWhole;
import static blockyard.spark.Fixtures.localFiles;
import static blockyard.spark.Fixtures.noise;
import static blockyard.spark.Fixtures.shuffleOf;
import static org.apache.spark.sql.functions.col;

import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.lang.ref.Reference;
import java.lang.ref.WeakReference;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.spark.HashPartitioner;
import org.apache.spark.MapOutputTrackerMaster;
import org.apache.spark.SparkConf;
import org.apache.spark.TaskContext;
import org.apache.spark.io.CompressionCodec$;
import org.apache.spark.memory.MemoryConsumer;
import org.apache.spark.memory.TaskMemoryManager;
import org.apache.spark.package$;
import org.apache.spark.scheduler.MapStatus;
import scala.Tuple2;

/** The plugin's own shuffle writer, with Spark in this JVM and 16 MiB of execution memory. */
final class WriterChecks {
  private static final int EXECUTION_BYTES = 16 * MIB;

  /** Records of 4 KiB that fill a quarter of that, and more than all of it. */
  private static final int FEW = 1000;
  private static final int MANY = 5000;

  private WriterChecks() {}

  static void run() throws Exception {
    check("each of Spark's codecs reads frames of any size as one stream", WriterChecks::codecs);
    try (Cluster cluster = new Cluster(conf(Fixtures.plugin()))) {
      everyWrite(cluster, "Java's serializer, on the heap");
      check("memory that another part of the task wants is given up", () -> yields(cluster));
      check("a task that fails after a spill leaves no file", () -> fails(cluster));
      check("large records are not kept alive once written", () -> forgets(cluster));
      check("long rows are whole, and the planner learns their size", () -> longRows(cluster));
    }
    List<Object> reported = new ArrayList<>();
    try (Cluster cluster = new Cluster(conf(Fixtures.plugin(
        "spark.serializer=org.apache.spark.serializer.KryoSerializer",
        "spark.memory.offHeap.enabled=true", "spark.memory.offHeap.size=" + EXECUTION_BYTES)))) {
      everyWrite(cluster, "Kryo, off the heap");
      check("Spark's writer takes over past the most partitions", () -> {
        for (int extra : new int[] {0, 1}) {
          long before = cluster.stats().get("bufferedOutputs");
          int partitions = PartitionBuffers.MAX_PARTITIONS + extra;
          expectWhole(cluster, shuffleOf(cluster, partitions, 2000).coalesce(1), 2000);
          expectEqual(before + 1 - extra, cluster.stats().get("bufferedOutputs"));
        }
      });
      if (hasRowChecksums()) {
        reported.addAll(rowChecksums(cluster));
      }
    }
    if (hasRowChecksums()) {
      check("the scheduler gets stock Spark's checksums of rows", () -> {
        try (Cluster stock = new Cluster(conf(Fixtures.stock()))) {
          expectEqual(rowChecksums(stock), reported);
          expect(reported.size() == 2 && !reported.contains(0L), "they are " + reported);
          stock.removeShuffles();
        }
      });
    }
  }

  private static SparkConf conf(SparkConf conf) {
    return conf.setMaster("local[1,2]").set("spark.buffer.pageSize", "1m")
        .set("spark.testing.memory", "" + EXECUTION_BYTES)
        .set("spark.testing.reservedMemory", "0").set("spark.memory.fraction", "1")
        .set("spark.sql.shuffle.orderIndependentChecksum.enabled", "true");
  }

  private static void codecs() throws IOException {
    for (String name : List.of("lz4", "lzf", "snappy", "zstd")) {
      SparkConf conf = Fixtures.stock("spark.io.compression.codec=" + name);
      Encoding encoding = new Encoding(conf);
      expect(encoding.allowsFrames(), name);
      ByteArrayOutputStream plain = new ByteArrayOutputStream();
      ByteArrayOutputStream frames = new ByteArrayOutputStream();
      for (int size : new int[] {1, 1024, 256 << 10, 1025, 16 << 10, 40_000}) {
        byte[] bytes = Arrays.copyOf(noise(size, size / 2 + 1), size + 1);
        plain.write(bytes, 0, size);
        encoding.compress(bytes, size, frames);
      }
      try (var in = CompressionCodec$.MODULE$.createCodec(conf)
          .compressedInputStream(new ByteArrayInputStream(frames.toByteArray()))) {
        expectEqual(plain.toByteArray(), in.readAllBytes());
      }
    }
  }

  private static void everyWrite(Cluster cluster, String how) {
    check("output is whole, and spills only when memory runs out, with " + how, () -> {
      for (int records : new int[] {0, 3, FEW, MANY}) {
        long before = cluster.stats().get("bufferedOutputs");
        Tally tally = expectWhole(cluster, shuffleOf(cluster, 4, records), records);
        expectEqual(List.of(), tally.failures);
        expectEqual((long) records, tally.recordsWritten);
        expectEqual(tally.bytesWritten, tally.localBytesRead);
        expectEqual(records == MANY, tally.bytesSpilled > 0);
        expectEqual(before + 1, cluster.stats().get("bufferedOutputs"));
        expectEqual(List.of(), localFiles("temp_shuffle.*"));
      }
    });
  }

  /** Shuffles records, and runs a step in the map task before the last. */
  private static Tally interrupted(Cluster cluster, int records, Cluster.Probe<?> step)
      throws Exception {
    return expectWhole(cluster, cluster.spark
        .parallelize(IntStream.range(0, records).boxed().collect(Collectors.toList()), 1)
        .mapToPair(n -> {
          if (n == records - 1) {
            step.call();
          }
          return new Tuple2<>(n, noise(n, 4096));
        })
        .partitionBy(new HashPartitioner(2)), records);
  }

  private static void yields(Cluster cluster) throws Exception {
    Tally tally = interrupted(cluster, FEW, () -> {
      TaskMemoryManager memory = TaskContext.get().taskMemoryManager();
      MemoryConsumer other = new MemoryConsumer(memory, memory.getTungstenMemoryMode()) {
        @Override
        public long spill(long wanted, MemoryConsumer trigger) {
          return 0;
        }
      };
      long wanted = EXECUTION_BYTES - 2 * MIB;
      expectEqual(wanted, other.acquireMemory(wanted));
      other.freeMemory(wanted);
      return null;
    });
    expectEqual(List.of(), tally.failures);
    expect(tally.bytesSpilled > 0, "nothing was spilled");
  }

  private static void fails(Cluster cluster) throws Exception {
    Tally tally = interrupted(cluster, MANY, () -> {
      if (TaskContext.get().attemptNumber() == 0) {
        throw new IOException("with " + localFiles("temp_shuffle.*").size() + " file");
      }
      return null;
    });
    expectEqual(1, tally.failures.size());
    String reason = tally.failures.get(0).reason().toString();
    expect(reason.contains("with 1 file"), reason);
    expectEqual(List.of(), localFiles("temp_shuffle.*"));
  }

  /** Stock Spark would sort these, and its stream would keep 50 for each partition. */
  private static void forgets(Cluster cluster) throws Exception {
    long before = cluster.stats().get("bufferedOutputs");
    var shuffle = cluster.spark.parallelize(List.of(0), 1).flatMapToPair(task -> {
      List<Reference<byte[]>> written = new ArrayList<>();
      return IntStream.range(0, 5).mapToObj(n -> {
        if (n == 4) {
          System.gc();
          expect(written.get(0).get() == null, "the first record is alive");
        }
        byte[] value = noise(n, MIB);
        written.add(new WeakReference<>(value));
        return new Tuple2<>(n, value);
      }).iterator();
    }).partitionBy(new HashPartitioner(Fixtures.BYPASS_UP_TO + 1));
    expectEqual(5L, shuffle.filter(it -> Arrays.equals(it._2(), noise(it._1(), MIB))).count());
    expectEqual(before + 1, cluster.stats().get("bufferedOutputs"));
  }

  /** Spark sorts rows before it deals them out in turn, so these lie in its pages. */
  private static void longRows(Cluster cluster) {
    cluster.sql.conf().set("spark.sql.adaptive.enabled", false);
    var rows =
        cluster.sql.range(10, 60, 1, 2).selectExpr("repeat(string(id), 4000)").repartition(3);
    expectEqual(
        IntStream.range(10, 60).mapToObj(n -> ("" + n).repeat(4000)).collect(Collectors.toSet()),
        rows.collectAsList().stream().map(row -> row.getString(0)).collect(Collectors.toSet()));
    // A row has a word for its nulls, and one for where its text lies.
    expectEqual(50 * 8016L, rows.queryExecution().executedPlan().longMetric("dataSize").value());
  }

  private static boolean hasRowChecksums() {
    return package$.MODULE$.SPARK_VERSION().compareTo("4.1") > 0;
  }

  private static List<Object> rowChecksums(Cluster cluster) throws Exception {
    cluster.removeShuffles();
    var rows = cluster.sql.range(0, 1000, 1, 2).repartition(3, col("id"));
    rows.collectAsList();
    var tracker = (MapOutputTrackerMaster) cluster.spark.env().mapOutputTracker();
    List<Object> checksums = new ArrayList<>();
    for (MapStatus status : tracker.shuffleStatuses().values().head().mapStatuses()) {
      checksums.add(MapStatus.class.getMethod("checksumValue").invoke(status));
    }
    // Spark removes a shuffle that nothing refers to.
    Reference.reachabilityFence(rows);
    return checksums;
  }
}
