package blockyard.spark;

import java.io.IOException;
import java.io.OutputStream;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/**
 * A map task's serialized bytes, by partition. A buffer that fills is compressed as a stream of its
 * own, a frame, and goes to the log. Spark's codecs read frames that lie end to end as one stream.
 */
final class PartitionBuffers extends OutputStream {
  /** With more, frames would be too short to compress well. */
  static final int MAX_PARTITIONS = 1024;

  private static final int TOTAL_BYTES = 16 << 20;
  private static final int MAX_BUFFER_BYTES = 256 << 10;
  private static final int FIRST_BUFFER_BYTES = 512;

  /** The most that one partition holds before it is compressed. */
  final int bufferBytes;

  private final Encoding encoding;
  private final FrameLog log;
  private final Partition[] partitions;
  private Partition selected;

  private static final class Partition {
    byte[] buffer = new byte[FIRST_BUFFER_BYTES];
    int used;

    /** Where each of its frames starts and ends in the log. */
    final List<long[]> frames = new ArrayList<>();
  }

  PartitionBuffers(int count, Encoding encoding, FrameLog log) {
    this.encoding = encoding;
    this.log = log;
    bufferBytes =
        Math.min(MAX_BUFFER_BYTES, Integer.highestOneBit(TOTAL_BYTES / Math.max(count, 1)));
    partitions = new Partition[count];
  }

  /** Chooses the partition that writes go to. */
  void select(int partition) {
    if (partitions[partition] == null) {
      partitions[partition] = new Partition();
    }
    selected = partitions[partition];
  }

  @Override
  public void write(int value) throws IOException {
    write(new byte[] {(byte) value}, 0, 1);
  }

  @Override
  public void write(byte[] bytes, int offset, int length) throws IOException {
    Partition partition = selected;
    for (int done = 0; done < length; ) {
      if (partition.used == partition.buffer.length) {
        makeRoom(partition);
      }
      int count = Math.min(length - done, partition.buffer.length - partition.used);
      System.arraycopy(bytes, offset + done, partition.buffer, partition.used, count);
      partition.used += count;
      done += count;
    }
  }

  /** Writes out the whole of a partition, compressed. An empty one has no bytes. */
  void drain(int index, OutputStream out) throws IOException {
    Partition partition = partitions[index];
    if (partition == null) {
      return;
    }
    for (long[] frame : partition.frames) {
      log.copy(frame[0], frame[1], out);
    }
    if (partition.used > 0) {
      encoding.compress(partition.buffer, partition.used, out);
    }
  }

  private void makeRoom(Partition partition) throws IOException {
    if (partition.used < bufferBytes) {
      partition.buffer = Arrays.copyOf(partition.buffer, Math.min(bufferBytes, 4 * partition.used));
      return;
    }
    long start = log.size();
    encoding.compress(partition.buffer, partition.used, log);
    partition.frames.add(new long[] {start, log.size()});
    partition.used = 0;
  }
}
