package blockyard.spark;

import org.apache.spark.storage.ShuffleDataBlockId;

/** Whose output a block is. */
final class MapTask {
  final int shuffleId;

  /** Unique to the attempt, except with {@code spark.shuffle.useOldFetchProtocol}. */
  final long mapId;

  /** The task's place in its stage, by which the scheduler knows what to recompute. */
  final int mapIndex;

  /** The number of reduce partitions. */
  final int partitions;

  MapTask(int shuffleId, long mapId, int mapIndex, int partitions) {
    this.shuffleId = shuffleId;
    this.mapId = mapId;
    this.mapIndex = mapIndex;
    this.partitions = partitions;
  }

  static ShuffleDataBlockId blockId(int shuffleId, long mapId) {
    return new ShuffleDataBlockId(shuffleId, mapId, 0);
  }

  ShuffleDataBlockId blockId() {
    return blockId(shuffleId, mapId);
  }
}
