package blockyard.spark;

import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.StandardOpenOption;
import java.util.Arrays;
import java.util.function.IntFunction;
import java.util.function.LongConsumer;
import org.apache.spark.shuffle.api.SingleSpillShuffleMapOutputWriter;

/** Takes a map output that the unsafe writer has whole in one file. Spark deletes what is left. */
final class SpillWriter implements SingleSpillShuffleMapOutputWriter {
  /** From this size on, the engine would give the output a file of its own anyway. */
  private static final long ADOPT_FROM_BYTES = 4 << 20;

  private final Store store;
  private final IntFunction<MapTask> mapWithPartitions;
  private final LongConsumer writeTime;

  SpillWriter(Store store, IntFunction<MapTask> mapWithPartitions, LongConsumer writeTime) {
    this.store = store;
    this.mapWithPartitions = mapWithPartitions;
    this.writeTime = writeTime;
  }

  @Override
  public void transferMapSpillFile(File spill, long[] lengths, long[] checksums)
      throws IOException {
    MapTask map = mapWithPartitions.apply(lengths.length);
    long[] committed = Arrays.stream(lengths).sum() < ADOPT_FROM_BYTES
        ? copy(map, spill, lengths, checksums)
        : adopt(map, spill, lengths, checksums);
    // Spark reports this array, and an earlier attempt may have won.
    System.arraycopy(committed, 0, lengths, 0, lengths.length);
  }

  private long[] copy(MapTask map, File spill, long[] lengths, long[] checksums)
      throws IOException {
    try (OutputWriter writer = new OutputWriter(store, map, writeTime);
        FileChannel file = FileChannel.open(spill.toPath())) {
      writer.copyPartitions(file, lengths);
      return writer.commitAllPartitions(checksums).getPartitionLengths();
    }
  }

  private long[] adopt(MapTask map, File spill, long[] lengths, long[] checksums)
      throws IOException {
    long start = System.nanoTime();
    ByteBuffer lastPartition = ByteBuffer.allocate(checksums.length * Long.BYTES);
    lastPartition.asLongBuffer().put(checksums);
    Files.write(spill.toPath(), lastPartition.array(), StandardOpenOption.APPEND);
    long[] all = Arrays.copyOf(lengths, lengths.length + 1);
    all[lengths.length] = lastPartition.capacity();

    Output output = store.commit(
        map, () -> Native.adopt(store.handle, map.shuffleId, map.mapId, spill.getPath(), all));
    writeTime.accept(System.nanoTime() - start);
    return output.lengths();
  }
}
