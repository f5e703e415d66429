package blockyard.spark;

import io.netty.handler.stream.ChunkedStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import org.apache.spark.network.buffer.ManagedBuffer;

/**
 * A run of one map output's partitions. Spark makes these for a whole request at once, so a slice
 * reads and holds nothing until it is consumed.
 */
final class Slice extends ManagedBuffer {
  private static final int TLS_CHUNK_BYTES = 64 << 10;

  private final Output output;
  private final int firstReduceId;
  private final long start;
  private final long end;

  /** That of the latest local stream. Spark opens one at a time. */
  private volatile Cursor streamed;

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
    Cursor cursor = cursor();
    streamed = cursor;
    return new SliceStream(cursor, cause -> output.fetchFailure(firstReduceId, cause));
  }

  /** For a task on another executor. */
  @Override
  public SliceRegion convertToNetty() {
    return new SliceRegion(cursor(), size());
  }

  /** For the same over TLS. It overrides a method from Spark 4.0 on. */
  public Object convertToNettyForSsl() {
    return new ChunkedStream(new SliceStream(cursor(), cause -> cause), TLS_CHUNK_BYTES);
  }

  @Override
  public ByteBuffer nioByteBuffer() throws IOException {
    if (size() > Integer.MAX_VALUE) {
      throw new IOException("blockyard: " + size() + " bytes do not fit in one buffer");
    }
    byte[] copy = new byte[(int) size()];
    try (Cursor cursor = cursor()) {
      for (int done = 0; done < copy.length; ) {
        done += cursor.read(copy, done, copy.length - done);
      }
    }
    return ByteBuffer.wrap(copy);
  }

  @Override
  public ManagedBuffer retain() {
    return this;
  }

  /** When a task ends early, as under a limit, Spark calls this and never closes the stream. */
  @Override
  public ManagedBuffer release() {
    Cursor cursor = streamed;
    if (cursor != null) {
      cursor.release();
    }
    return this;
  }

  private Cursor cursor() {
    return new Cursor(output, start, end);
  }
}
