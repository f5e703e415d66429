package blockyard.spark;

import java.util.Arrays;
import java.util.Locale;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaPairRDD;
import scala.Tuple2;

/** Counts the words of some files, and shows where the shuffle went. */
public final class WordCount {
  private WordCount() {}

  public static void main(String[] files) throws Exception {
    SparkConf conf =
        new SparkConf().set("spark.shuffle.manager", "blockyard.spark.BlockyardShuffleManager");
    try (Cluster cluster = new Cluster(conf)) {
      JavaPairRDD<Integer, String> ranking = cluster.spark.textFile(String.join(",", files))
          .flatMap(line -> Arrays.asList(line.toLowerCase(Locale.ROOT).split("\\P{L}+")).iterator())
          .filter(word -> !word.isEmpty())
          .mapToPair(word -> new Tuple2<>(word, 1))
          .reduceByKey(Integer::sum, 4)
          .mapToPair(Tuple2::swap);
      Tally tally = cluster.tally(() -> {
        ranking.sortByKey(false).take(10)
            .forEach(entry -> System.out.printf("%7d %s%n", entry._1(), entry._2()));
        return null;
      });

      System.out.printf("%nSpark wrote %d shuffle bytes, and fetched %d from another executor.%n",
          tally.bytesWritten, tally.remoteBytesRead);
      cluster.onEachExecutor(BlockyardShuffleManager::stats).forEach((executor, stats) ->
          System.out.printf("Executor %s holds %d map outputs: %d bytes in memory, %d on disk.%n",
              executor, stats.get("mapOutputs"), stats.get("memoryBytes"), stats.get("diskBytes")));
    }
  }
}
