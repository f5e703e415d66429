package blockyard.spark;

import static org.apache.spark.sql.functions.col;

import java.util.Random;
import java.util.stream.IntStream;
import org.apache.spark.HashPartitioner;
import org.apache.spark.sql.SparkSession;
import scala.Tuple2;

/** Jobs that only shuffle bytes that do not compress, named by stock Spark's writer for them. */
enum Workload {
  SMALL_BYPASS(Api.SQL, 100, 100, 200_000),
  SMALL_UNSAFE(Api.SQL, 200, 201, 400_000),
  SMALL_SORT(Api.RDD, 200, 201, 40_000),
  LARGE_BYPASS(Api.SQL, 4, 8, 4_000_000),
  LARGE_UNSAFE(Api.SQL, 4, 201, 4_000_000),
  LARGE_SORT(Api.RDD, 4, 201, 400_000);

  /** Above 200 partitions, SQL gets the unsafe writer and an RDD the sort writer. */
  private enum Api { SQL, RDD }

  private static final int COLUMNS = 12;
  private static final int RECORD_BYTES = 1024;

  private final int maps;
  private final int partitions;
  private final Api api;
  private final int records;

  Workload(Api api, int maps, int partitions, int records) {
    this.api = api;
    this.maps = maps;
    this.partitions = partitions;
    this.records = records;
  }

  long run(SparkSession sql) {
    return api == Api.SQL ? inSql(sql) : onRdds(sql);
  }

  private long inSql(SparkSession sql) {
    // Since rand is not deterministic, the optimiser cannot move the columns after the shuffle.
    String[] columns = IntStream.range(0, COLUMNS)
        .mapToObj(n -> "xxhash64(rand(" + n + ")) as c" + n).toArray(String[]::new);
    return sql.range(0, records, 1, maps).selectExpr(columns)
        .repartition(partitions, col("c0"))
        .selectExpr("sum(hash(*))")
        .first().getLong(0);
  }

  private long onRdds(SparkSession sql) {
    return sql.range(0, records, 1, maps).javaRDD()
        .mapToPair(id -> {
          byte[] value = new byte[RECORD_BYTES];
          new Random(id).nextBytes(value);
          return new Tuple2<>(id, value);
        })
        .partitionBy(new HashPartitioner(partitions))
        .map(record -> record._1() * record._2()[RECORD_BYTES - 1])
        .reduce(Long::sum);
  }
}
