package org.apache.spark.shuffle;

import java.util.Map;
import org.apache.spark.SparkConf;
import org.apache.spark.storage.BlockManager;

/** Declares the constructors that {@code ResolverBase} calls. It is not in the jar. */
public class IndexShuffleBlockResolver {
  public IndexShuffleBlockResolver(SparkConf conf, BlockManager blocks) {}

  public IndexShuffleBlockResolver(SparkConf conf, BlockManager blocks, Map<?, ?> tasksByShuffle) {}
}
