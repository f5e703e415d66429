package blockyard.spark;

import java.io.Closeable;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.ByteBuffer;
import java.nio.channels.ReadableByteChannel;
import java.util.Objects;
import java.util.function.LongConsumer;
import org.apache.spark.shuffle.api.ShuffleMapOutputWriter;
import org.apache.spark.shuffle.api.ShufflePartitionWriter;
import org.apache.spark.shuffle.api.metadata.MapOutputCommitMessage;

/**
 * One attempt at a map task's output. The bytes are already compressed and encrypted. Spark's
 * checksums are stored with them, as one more partition after the last.
 */
final class OutputWriter implements ShuffleMapOutputWriter, Closeable {
  private final Store store;
  private final MapTask map;
  private final long handle;

  /** Is told the nanoseconds of the work that Spark does not time as shuffle writing. */
  private final LongConsumer writeTime;

  /** Bytes of {@code partition} that the engine does not have yet. Null once closed. */
  private ByteBuffer pending = Buffers.take();

  private int partition;

  OutputWriter(Store store, MapTask map, LongConsumer writeTime) throws IOException {
    this.store = store;
    this.map = map;
    this.writeTime = writeTime;
    handle = Native.begin(store.handle, map.shuffleId, map.mapId, map.partitions + 1);
  }

  @Override
  public ShufflePartitionWriter getPartitionWriter(int reduceId) {
    return new Partition(Objects.checkIndex(reduceId, map.partitions));
  }

  /** Writes every partition from a source that has them end to end, reading many at a time. */
  synchronized void copyPartitions(ReadableByteChannel source, long[] lengths) throws IOException {
    long start = System.nanoTime();
    drain();
    int used = 0;
    for (int reduceId = 0; reduceId < lengths.length; reduceId++) {
      for (long left = lengths[reduceId]; left > 0; ) {
        if (used == pending.position()) {
          used = 0;
          if (source.read(pending.clear()) < 0) {
            throw new IOException(map.blockId() + ": its spill ends in partition " + reduceId);
          }
        }
        int count = (int) Math.min(left, pending.position() - used);
        Native.write(store.handle, handle, reduceId, pending, used, used + count);
        used += count;
        left -= count;
      }
    }
    pending.clear();
    writeTime.accept(System.nanoTime() - start);
  }

  @Override
  public synchronized MapOutputCommitMessage commitAllPartitions(long[] checksums)
      throws IOException {
    long start = System.nanoTime();
    try {
      for (long checksum : checksums) {
        roomFor(map.partitions, Long.BYTES).putLong(checksum);
      }
      drain();
      Output output = store.commit(map, () -> Native.commit(store.handle, handle));
      return MapOutputCommitMessage.of(output.lengths());
    } finally {
      close();
      writeTime.accept(System.nanoTime() - start);
    }
  }

  @Override
  public void abort(Throwable cause) {
    close();
  }

  /** Frees everything that has not been committed. */
  @Override
  public synchronized void close() {
    if (pending != null) {
      Buffers.giveBack(pending);
      pending = null;
      Native.abort(store.handle, handle);
    }
  }

  private synchronized void append(int reduceId, byte[] bytes, int offset, int length)
      throws IOException {
    for (int done = 0; done < length; ) {
      ByteBuffer room = roomFor(reduceId, 1);
      int count = Math.min(length - done, room.remaining());
      room.put(bytes, offset + done, count);
      done += count;
    }
  }

  private ByteBuffer roomFor(int reduceId, int bytes) throws IOException {
    if (pending == null || reduceId != partition || pending.remaining() < bytes) {
      drain();
      partition = reduceId;
    }
    return pending;
  }

  private void drain() throws IOException {
    if (pending == null) {
      throw new IOException("the writer of " + map.blockId() + " is closed");
    }
    if (pending.position() > 0) {
      Native.write(store.handle, handle, partition, pending, 0, pending.position());
    }
    pending.clear();
  }

  private final class Partition extends OutputStream implements ShufflePartitionWriter {
    private final int reduceId;
    private long written;

    Partition(int reduceId) {
      this.reduceId = reduceId;
    }

    @Override
    public OutputStream openStream() {
      return this;
    }

    @Override
    public long getNumBytesWritten() {
      return written;
    }

    @Override
    public void write(int value) throws IOException {
      write(new byte[] {(byte) value}, 0, 1);
    }

    @Override
    public void write(byte[] bytes, int offset, int length) throws IOException {
      Objects.checkFromIndexSize(offset, length, bytes.length);
      append(reduceId, bytes, offset, length);
      written += length;
    }
  }
}
