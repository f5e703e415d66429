package blockyard.spark;

import static org.apache.spark.sql.functions.col;

import java.util.Random;
import java.util.stream.IntStream;
import org.apache.spark.HashPartitioner;
import scala.Tuple2;

/** The benchmark's jobs. Each shuffles bytes that do not compress, and reads them all. */
enum Workload {
  SMALL_BYPASS("Small, bypass-merge", Api.SQL, 100, 100, 200_000),
  SMALL_UNSAFE("Small, unsafe", Api.SQL, 200, 201, 400_000),
  SMALL_SORT("Small, sort", Api.RDD, 200, 201, 40_000),
  LARGE_BYPASS("Large, bypass-merge", Api.SQL, 4, 8, 4_000_000),
  LARGE_UNSAFE("Large, unsafe", Api.SQL, 4, 201, 4_000_000),
  LARGE_SORT("Large, sort", Api.RDD, 4, 201, 400_000);

  /** Above 200 partitions, SQL gets the unsafe writer and an RDD the sort writer. */
  private enum Api { SQL, RDD }

  private static final int COLUMNS = 12;
  private static final int RECORD_BYTES = 1024;

  final String title;
  final int maps;
  final int partitions;
  private final Api api;
  private final int records;

  Workload(String title, Api api, int maps, int partitions, int records) {
    this.title = title;
    this.api = api;
    this.maps = maps;
    this.partitions = partitions;
    this.records = records;
  }

  long run(Cluster cluster) {
    return api == Api.SQL ? inSql(cluster) : onRdds(cluster);
  }

  private long inSql(Cluster cluster) {
    // Since rand is not deterministic, the optimiser cannot move the columns after the shuffle.
    String[] columns = IntStream.range(0, COLUMNS)
        .mapToObj(n -> "xxhash64(rand(" + n + ")) as c" + n).toArray(String[]::new);
    return cluster.sql.range(0, records, 1, maps).selectExpr(columns)
        .repartition(partitions, col("c0"))
        .selectExpr("sum(hash(*))")
        .first().getLong(0);
  }

  private long onRdds(Cluster cluster) {
    return cluster.sql.range(0, records, 1, maps).javaRDD()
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
