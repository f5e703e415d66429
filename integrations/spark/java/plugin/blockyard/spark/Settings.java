package blockyard.spark;

import java.util.List;
import java.util.Locale;
import java.util.function.Function;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkContext$;
import org.apache.spark.network.util.JavaUtils;
import scala.Tuple2;

/** The {@code spark.blockyard.*} settings, checked. */
final class Settings {
  private static final String PREFIX = "spark.blockyard.";
  private static final List<String> NAMES = List.of("shards", "memory", "io", "directIo");
  private static final int MAX_SHARDS = 256;
  private static final int CORES_PER_SHARD = 4;
  private static final Pattern EXECUTOR_CORES =
      Pattern.compile("^\\S+ExecutorBackend .*--cores (\\d+)");

  final int shards;
  final long memory;
  final String io;
  final boolean directIo;

  Settings(SparkConf conf) {
    for (Tuple2<String, String> setting : conf.getAllWithPrefix(PREFIX)) {
      if (!NAMES.contains(setting._1())) {
        throw new IllegalArgumentException(
            PREFIX + setting._1() + " is not a setting; those of blockyard are " + NAMES);
      }
    }
    int cores = cores(conf, System.getProperty("sun.java.command", ""));
    int usualShards = Math.min(MAX_SHARDS, 1 + (cores - 1) / CORES_PER_SHARD);
    shards = read(conf, "shards", "" + usualShards, "from 1 to " + MAX_SHARDS, text -> {
      int count = Integer.parseInt(text);
      return count >= 1 && count <= MAX_SHARDS ? count : null;
    });
    // A bare 512 is far more likely to mean MiB, as in Spark's memory settings, than bytes.
    memory = read(conf, "memory", "128m", "0, or a size from 1m up, such as 512m", text -> {
      long bytes = JavaUtils.byteStringAsBytes(text);
      return bytes == 0 || bytes >= 1 << 20 ? bytes : null;
    });
    io = read(conf, "io", "auto", "auto, uring or blocking",
        text -> List.of("auto", "uring", "blocking").contains(text) ? text : null);
    directIo = read(conf, "directIo", "false", "true or false",
        text -> List.of("true", "false").contains(text) ? Boolean.valueOf(text) : null);
  }

  /**
   * How many cores this JVM runs tasks on. Only an executor's command line says so for certain: a
   * standalone worker or a resource profile need not follow {@code spark.executor.cores}.
   */
  static int cores(SparkConf conf, String command) {
    String master = conf.get("spark.master", "");
    if (master.startsWith("local[")) {
      return SparkContext$.MODULE$.numDriverCores(master, conf);
    }
    Matcher given = EXECUTOR_CORES.matcher(command);
    return Integer.parseInt(
        given.find() ? given.group(1) : conf.get("spark.executor.cores", "1").trim());
  }

  /** {@code parse} refuses a value by returning null or by throwing. */
  private static <T> T read(
      SparkConf conf, String name, String usual, String allowed, Function<String, T> parse) {
    String text = conf.get(PREFIX + name, usual);
    T value;
    try {
      value = parse.apply(text.trim().toLowerCase(Locale.ROOT));
    } catch (IllegalArgumentException e) {
      value = null;
    }
    if (value == null) {
      throw new IllegalArgumentException(
          PREFIX + name + " is \"" + text + "\"; it must be " + allowed);
    }
    return value;
  }

  @Override
  public String toString() {
    return "shards=" + shards + ", memory=" + memory + ", directIo=" + directIo;
  }
}
