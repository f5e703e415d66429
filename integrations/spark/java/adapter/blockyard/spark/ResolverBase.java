package blockyard.spark;

import java.util.Map;
import org.apache.spark.SparkConf;
import org.apache.spark.shuffle.IndexShuffleBlockResolver;

/**
 * Spark's resolver, whose constructors differ between versions. The JVM links a call when it first
 * runs, so only the one that is used need exist.
 */
abstract class ResolverBase extends IndexShuffleBlockResolver {
  /** For Spark 4, and the first releases of 3.5. */
  ResolverBase(SparkConf conf) {
    super(conf, null);
  }

  /** For the later releases of 3.5. */
  ResolverBase(SparkConf conf, Map<?, ?> tasksByShuffle) {
    super(conf, null, tasksByShuffle);
  }
}
