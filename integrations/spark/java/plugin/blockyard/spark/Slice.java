package blockyard.spark;

import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import org.apache.spark.network.buffer.ManagedBuffer;

/**
 * A run of one map output's partitions. Spark makes these for a whole request at once, so a slice
 * reads and holds nothing, and has no references to count.
 */
final class Slice extends ManagedBuffer {
  private final Output output;
  private final int firstReduceId;
  private final long start;
  private final long end;

  Slice(Output output, int firstReduceId, long start, long end) {
    this.output = output;
    this.firstReduceId = firstReduceId;
    this.start = start;
    this.end = end;
  }

  @Override
  public long size() {
    return end - start;
  }

  /** For a local task. It must not throw: Spark asserts that only a file's buffer does. */
  @Override
  public InputStream createInputStream() {
    return new SliceStream(cursor(), cause -> output.fetchFailure(firstReduceId, cause));
  }

  /** For a task on another executor. */
  @Override
  public SliceRegion convertToNetty() {
    return new SliceRegion(cursor(), size());
  }

  @Override
  public ByteBuffer nioByteBuffer() throws IOException {
    if (size() > Integer.MAX_VALUE) {
      throw new IOException("blockyard: " + size() + " bytes do not fit in one buffer");
    }
    ByteBuffer copy = ByteBuffer.allocate((int) size());
    try (Cursor cursor = cursor()) {
      while (copy.hasRemaining()) {
        copy.put(cursor.window());
      }
    }
    return copy.flip();
  }

  @Override
  public ManagedBuffer retain() {
    return this;
  }

  @Override
  public ManagedBuffer release() {
    return this;
  }

  private Cursor cursor() {
    return new Cursor(output, start, end);
  }
}
