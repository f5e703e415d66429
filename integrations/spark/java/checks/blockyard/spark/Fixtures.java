package blockyard.spark;

import static blockyard.spark.Checks.expect;
import static blockyard.spark.Checks.expectEqual;

import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.spark.FetchFailed;
import org.apache.spark.HashPartitioner;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaPairRDD;
import scala.Tuple2;

/** What several groups of checks share. */
final class Fixtures {
  static final int MIB = 1 << 20;

  /** Up to this many partitions get the bypass-merge writer. Spark's 200 would take more tasks. */
  static final int BYPASS_UP_TO = 5;

  static final String[] LOCAL_DIRS = System.getenv("SPARK_LOCAL_DIRS").split(",");

  private Fixtures() {}

  /** Each setting is {@code name=value}. */
  static SparkConf stock(String... settings) {
    SparkConf conf = new SparkConf()
        .set("spark.shuffle.sort.bypassMergeThreshold", "" + BYPASS_UP_TO)
        .set("spark.sql.autoBroadcastJoinThreshold", "-1")
        .set("spark.locality.wait", "0")
        .set("spark.executor.heartbeatInterval", "1s")
        .set("spark.shuffle.io.retryWait", "1s")
        .set("spark.shuffle.io.maxRetries", "1");
    for (String setting : settings) {
      String[] parts = setting.split("=", 2);
      conf.set(parts[0], parts[1]);
    }
    return conf;
  }

  static SparkConf plugin(String... settings) {
    return stock(settings).setIfMissing("spark.shuffle.manager", Observer.class.getName());
  }

  /** Bytes that do not compress. */
  static byte[] noise(int seed, int size) {
    byte[] bytes = new byte[size];
    new Random(seed).nextBytes(bytes);
    return bytes;
  }

  /** A shuffle of 4 KiB records, in which map task {@code n} writes {@code records[n]} of them. */
  static JavaPairRDD<Integer, byte[]> shuffleOf(Cluster cluster, int partitions, int... records) {
    List<Integer> counts = IntStream.of(records).boxed().collect(Collectors.toList());
    return cluster.spark.parallelize(counts, counts.size())
        .flatMapToPair(count ->
            IntStream.range(0, count).mapToObj(n -> new Tuple2<>(n, noise(n, 4096))).iterator())
        .partitionBy(new HashPartitioner(partitions));
  }

  /** Reads a shuffle like that, and checks that it has every record once, whole. */
  static Tally expectWhole(Cluster cluster, JavaPairRDD<Integer, byte[]> shuffle, int... records)
      throws Exception {
    List<Integer> expected = IntStream.of(records).flatMap(count -> IntStream.range(0, count))
        .sorted().boxed().collect(Collectors.toList());
    return cluster.tally(() -> {
      List<Integer> keys = new ArrayList<>(
          shuffle.map(it -> Arrays.equals(it._2(), noise(it._1(), 4096)) ? it._1() : -1).collect());
      keys.sort(null);
      expect(keys.equals(expected), "the records differ");
      return null;
    });
  }

  /** The first failure among some tasks, all of which must be fetch failures. */
  static FetchFailed fetchFailure(Tally tally) {
    expect(!tally.failures.isEmpty(), "no task failed");
    tally.failures.forEach(it -> expect(it.reason() instanceof FetchFailed, "" + it.reason()));
    return (FetchFailed) tally.failures.get(0).reason();
  }

  static void expectEmptyStores(Cluster cluster) throws Exception {
    Map<String, Long> stats = cluster.stats();
    for (String name : List.of("mapOutputs", "openWriters", "memoryBytes", "diskBytes")) {
      expect(stats.get(name) == 0, "something is left: " + stats);
    }
    Cluster.await("memory and large files are freed",
        () -> cluster.stats().get("memoryUsed") == 0 && largeOutputs().isEmpty());
  }

  /** The files under Spark's local dirs whose names match. They may come and go meanwhile. */
  static List<File> localFiles(String pattern) {
    List<File> all = Arrays.stream(LOCAL_DIRS).map(File::new).collect(Collectors.toList());
    for (int next = 0; next < all.size(); next++) {
      File[] children = all.get(next).listFiles();
      all.addAll(children == null ? List.of() : List.of(children));
    }
    all.removeIf(file -> !file.getName().matches(pattern));
    return all;
  }

  /** The map outputs on disk that are too large to share a file. */
  static List<File> largeOutputs() {
    return localFiles(".*\\.blk");
  }

  /** One marker for each local dir of each store. */
  static List<File> storeMarkers() {
    return localFiles("\\.blockyard-scratch");
  }

  /** Flips a bit of the one large output, well past what a reader takes in at first. */
  static void damageTheLargeOutput() throws IOException {
    List<File> files = largeOutputs();
    expectEqual(1, files.size());
    try (RandomAccessFile file = new RandomAccessFile(files.get(0), "rw")) {
      file.seek(3 * MIB);
      int value = file.read();
      file.seek(3 * MIB);
      file.write(value ^ 1);
    }
  }
}
