package blockyard.spark;

import java.util.List;
import org.apache.spark.SparkConf;
import org.apache.spark.package$;

/** What the plugin needs of Spark. */
final class Compatibility {
  /** The plugin extends classes that are private to Spark, and minor releases change them. */
  private static final List<String> VERSIONS = List.of("3.5", "4.0", "4.1", "4.2", "4.3");

  private static final String IO_PLUGIN = "spark.shuffle.sort.io.plugin.class";
  private static final String HOST_LOCAL_READS = "spark.shuffle.readHostLocalDisk";
  private static final String MIGRATION = "spark.storage.decommission.shuffleBlocks.enabled";

  private Compatibility() {}

  /** Refuses a Spark or a setting that cannot work, and adds those that the plugin implies. */
  static SparkConf enforce(SparkConf conf) {
    checkVersion(package$.MODULE$.SPARK_VERSION());
    refuse(conf, "spark.shuffle.push.enabled", false, "push-based shuffle sends Spark's own files");
    refuse(conf, "spark.shuffle.service.enabled", false,
        "the external shuffle service serves Spark's own files");
    // Decommissioning migrates shuffles unless it is told not to.
    refuse(conf, MIGRATION, isTrue(conf, "spark.storage.decommission.enabled", false),
        "shuffle migration moves Spark's own files");
    refuse(conf, HOST_LOCAL_READS, false, "an executor cannot read another's store");

    String ours = BlockyardShuffleDataIO.class.getName();
    String plugin = conf.get(IO_PLUGIN, ours).trim();
    if (!plugin.equals(ours)) {
      throw new IllegalArgumentException(
          IO_PLUGIN + " is " + plugin + ", whose output blockyard cannot read; leave it unset");
    }
    return conf.set(IO_PLUGIN, ours).set(HOST_LOCAL_READS, "false");
  }

  static void checkVersion(String version) {
    if (VERSIONS.stream().noneMatch(minor -> version.startsWith(minor + "."))) {
      throw new IllegalArgumentException("blockyard works with Spark "
          + String.join(", ", VERSIONS) + ", and this is Spark " + version);
    }
  }

  private static void refuse(SparkConf conf, String name, boolean usual, String reason) {
    if (isTrue(conf, name, usual)) {
      throw new IllegalArgumentException(name + " must be false with blockyard: " + reason);
    }
  }

  /** Spark's own readers of these settings trim them, which {@code getBoolean} does not. */
  private static boolean isTrue(SparkConf conf, String name, boolean usual) {
    return Boolean.parseBoolean(conf.get(name, String.valueOf(usual)).trim());
  }
}
