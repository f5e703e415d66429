package blockyard.spark;

import java.io.Closeable;
import java.io.IOException;
import java.nio.ByteBuffer;

/** Reads a range of a map output through one direct buffer. Its owner does the locking. */
final class Cursor implements Closeable {
  private final Output output;
  private final long end;

  /** Where the bytes after the window start. */
  private long next;

  private ByteBuffer window;
  private boolean closed;

  Cursor(Output output, long start, long end) {
    this.output = output;
    this.next = start;
    this.end = end;
  }

  long remaining() {
    return end - next + (window == null ? 0 : window.remaining());
  }

  /** The next bytes, for the caller to consume. It is empty only at the end. */
  ByteBuffer window() throws IOException {
    if (closed) {
      throw new IOException("blockyard: the reader is closed");
    }
    if (window == null) {
      window = Buffers.take().limit(0);
    }
    if (!window.hasRemaining() && next < end) {
      // Long reads keep to the boundaries of the engine's checksums, so that none is read twice.
      long left = end - next;
      int length = (int) (left <= Buffers.SIZE ? left : Buffers.SIZE - next % Buffers.SIZE);
      output.read(next, window, length);
      window.clear().limit(length);
      next += length;
    }
    return window;
  }

  @Override
  public void close() {
    closed = true;
    if (window != null) {
      Buffers.giveBack(window);
      window = null;
    }
  }
}
