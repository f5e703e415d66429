package blockyard.spark;

import static org.apache.spark.sql.functions.col;
import static org.apache.spark.sql.functions.expr;

import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import org.apache.commons.codec.digest.DigestUtils;
import org.apache.spark.api.java.JavaPairRDD;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import scala.Tuple2;

/** A group-by, a join and a sort, arranged so that Spark picks a given shuffle writer. */
final class Scenario {
  enum Writer {
    BYPASS("BypassMergeSortShuffleHandle", Fixtures.BYPASS_UP_TO),
    UNSAFE("SerializedShuffleHandle", Fixtures.BYPASS_UP_TO + 2),
    SORT("BaseShuffleHandle", Fixtures.BYPASS_UP_TO + 2);

    final String handle;
    final int partitions;

    Writer(String handle, int partitions) {
      this.handle = handle;
      this.partitions = partitions;
    }
  }

  enum Shape {
    /** Fewer keys than partitions, so some are empty. */
    SPARSE(24_000, 4),
    DENSE(120_000, 5_000),
    EMPTY(0, 1);

    final int ids;
    final int keys;

    Shape(int ids, int keys) {
      this.ids = ids;
      this.keys = keys;
    }
  }

  final Writer writer;
  final Shape shape;
  final boolean adaptive;

  private Scenario(Writer writer, Shape shape, boolean adaptive) {
    this.writer = writer;
    this.shape = shape;
    this.adaptive = adaptive;
  }

  static List<Scenario> all(Shape shape) {
    List<Scenario> all = new ArrayList<>();
    for (Writer writer : Writer.values()) {
      all.add(new Scenario(writer, shape, false));
      all.add(new Scenario(writer, shape, true));
    }
    return all;
  }

  /** The number of rows and a digest of them, for each job. */
  Map<String, String> run(SparkSession sql) {
    sql.conf().set("spark.sql.adaptive.enabled", adaptive);
    sql.conf().set("spark.sql.shuffle.partitions", writer.partitions);
    // Of four map tasks, one has no rows, and one too few to be forced to spill.
    Dataset<Row> facts = sql.range(0, Math.max(shape.ids, 4), 1, 4)
        .where("id < " + shape.ids)
        .where("spark_partition_id() < 2 or (spark_partition_id() = 2 and id % 11 = 0)")
        .selectExpr("id % " + shape.keys + " as key", "sha2(cast(id as string), 256) as text");
    Dataset<Row> names =
        sql.range(0, shape.keys + 1, 1, 2).selectExpr("id as key", "hex(id * 7919) as text");
    return writer == Writer.SORT ? onRdds(facts, names) : inSql(facts, names);
  }

  private static Map<String, String> inSql(Dataset<Row> facts, Dataset<Row> names) {
    var texts = expr("md5(concat_ws(',', sort_array(collect_list(text))))");
    return Map.of(
        "group-by", digest(facts.groupBy("key").agg(texts).collectAsList(), false),
        "join", digest(facts.join(names, "key").collectAsList(), false),
        "sort", digest(facts.sort("text").collectAsList(), true));
  }

  /** SQL never picks the sort writer, so here adaptive execution shapes its input. */
  private Map<String, String> onRdds(Dataset<Row> facts, Dataset<Row> names) {
    JavaPairRDD<Long, String> left = pairs(facts.repartition(col("key")));
    JavaPairRDD<Long, String> groups = left.groupByKey(writer.partitions)
        .mapValues(texts -> digest(texts, false));
    return Map.of(
        "group-by", digest(groups.collect(), false),
        "combine", digest(left.reduceByKey((a, b) -> a.compareTo(b) < 0 ? a : b).collect(), false),
        "join", digest(left.join(pairs(names), writer.partitions).collect(), false),
        "sort", digest(
            left.mapToPair(Tuple2::swap).sortByKey(true, writer.partitions).collect(), true));
  }

  private static JavaPairRDD<Long, String> pairs(Dataset<Row> rows) {
    return rows.javaRDD().mapToPair(row -> new Tuple2<>(row.getLong(0), row.getString(1)));
  }

  private static String digest(Iterable<?> rows, boolean ordered) {
    List<String> lines = new ArrayList<>();
    rows.forEach(row -> lines.add(row.toString()));
    if (!ordered) {
      lines.sort(null);
    }
    return lines.size() + " rows, " + DigestUtils.md5Hex(String.join("\n", lines));
  }

  @Override
  public String toString() {
    return (writer + " writer, " + shape + " data").toLowerCase(Locale.ROOT)
        + (adaptive ? ", adaptive" : "");
  }
}
