package blockyard.spark;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.spark.SparkConf;

/**
 * One side of the benchmark: a cluster that runs each workload named on its input, and answers with
 * a line of figures. The arguments are Spark settings, as {@code name=value}.
 */
public final class Contestant {
  private Contestant() {}

  public static void main(String[] settings) throws Exception {
    SparkConf conf = new SparkConf();
    for (String setting : settings) {
      String[] parts = setting.split("=", 2);
      conf.set(parts[0], parts[1]);
    }
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    try (Cluster cluster = new Cluster(conf)) {
      System.out.println("ready");
      for (String name = input.readLine(); name != null; name = input.readLine()) {
        Workload workload = Workload.valueOf(name);
        AtomicLong result = new AtomicLong();
        Tally tally = cluster.tally(() -> result.addAndGet(workload.run(cluster)));
        cluster.removeShuffles();
        System.out.println(result + " " + tally.bytesWritten + " " + tally.nanos / 1_000_000 + " "
            + tally.writeNanos / 1_000_000 + " " + tally.fetchWaitMillis);
      }
    }
  }
}
