package blockyard.spark;

import static blockyard.spark.Checks.check;
import static blockyard.spark.Checks.expect;
import static blockyard.spark.Checks.expectEqual;
import static blockyard.spark.Checks.expectFailure;
import static blockyard.spark.Fixtures.plugin;
import static blockyard.spark.Fixtures.stock;

import java.util.List;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkContext;

/** What is refused at start, and what is not. */
final class SettingsChecks {
  private SettingsChecks() {}

  static void run() {
    check("settings that cannot work are refused by name", () -> {
      for (String setting : List.of(
          "spark.shuffle.service.enabled=true",
          "spark.shuffle.service.enabled= TRUE\r",
          "spark.shuffle.push.enabled=true",
          "spark.storage.decommission.shuffleBlocks.enabled=true",
          "spark.shuffle.readHostLocalDisk=true",
          "spark.shuffle.sort.io.plugin.class=another.Plugin",
          "spark.blockyard.shard=2",
          "spark.blockyard.shards=0",
          "spark.blockyard.shards=257",
          "spark.blockyard.shards=two",
          "spark.blockyard.memory=512",
          "spark.blockyard.memory=-1g",
          "spark.blockyard.memory=1.5g",
          "spark.blockyard.memory=99999999p",
          "spark.blockyard.io=aio",
          "spark.blockyard.directIo=yes")) {
        expectRefusal(setting.split("=")[0], plugin(setting));
      }
    });

    check("Spark is accepted by its minor version, and refused by name", () -> {
      List.of("3.5.0", "3.5.1-amzn-2", "4.0.0", "4.3.17").forEach(Compatibility::checkVersion);
      for (String version : List.of("3.4.4", "3.50.0", "4.4.0", "14.0.0", "<unknown>")) {
        expectFailure(IllegalArgumentException.class, "this is Spark " + version,
            () -> Compatibility.checkVersion(version));
      }
    });

    check("cores are those of an executor's command, or of a local master", () -> {
      String executor = "org.apache.spark.executor.YarnCoarseGrainedExecutorBackend --cores 16 -x";
      expectEqual(16, Settings.cores(stock("spark.executor.cores=2"), executor));
      expectEqual(2, Settings.cores(stock("spark.executor.cores=2"), "SparkSubmit job --cores x"));
      expectEqual(12, Settings.cores(stock("spark.master=local[12,3]"), ""));
    });

    check("decommissioning is refused only while it would migrate shuffles", () -> {
      String migration = "spark.storage.decommission.shuffleBlocks.enabled";
      String decommission = "spark.storage.decommission.enabled=true";
      expectRefusal(migration, plugin(decommission));
      new BlockyardShuffleManager(plugin(decommission, migration + "=false")).stop();
    });

    check("settings have defaults, and any letter case or padding", () -> {
      Settings usual = new Settings(stock());
      expectEqual(List.of(1, 128L << 20, "auto", false), valuesOf(usual));
      expectEqual(3, new Settings(stock("spark.executor.cores=9")).shards);
      Settings given = new Settings(stock("spark.blockyard.shards= 4", "spark.blockyard.memory=2G ",
          "spark.blockyard.io=Blocking\r", "spark.blockyard.directIo=TRUE"));
      expectEqual(List.of(4, 2L << 30, "blocking", true), valuesOf(given));
    });

    check("a refusal stops Spark from starting", () -> {
      expectNoStart("spark.shuffle.service.enabled", plugin("spark.shuffle.service.enabled=true"));
      expectNoStart("spark.shuffle.manager must be",
          stock("spark.shuffle.sort.io.plugin.class=" + BlockyardShuffleDataIO.class.getName()));
    });
  }

  private static List<Object> valuesOf(Settings settings) {
    return List.of(settings.shards, settings.memory, settings.io, settings.directIo);
  }

  private static void expectRefusal(String name, SparkConf conf) {
    expectFailure(IllegalArgumentException.class, name, () -> new BlockyardShuffleManager(conf));
  }

  private static void expectNoStart(String words, SparkConf conf) {
    Throwable failure =
        expectFailure(Exception.class, "", () -> new SparkContext(conf.setMaster("local")).stop());
    while (failure.getCause() != null) {
      failure = failure.getCause();
    }
    expect(failure.getMessage().contains(words), "" + failure);
  }
}
