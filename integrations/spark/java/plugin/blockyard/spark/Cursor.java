package blockyard.spark;

import java.io.Closeable;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.WritableByteChannel;

/**
 * Reads a range of a map output in place, one pinned window at a time. The window points into the
 * engine's memory, so it is used only under this object's lock.
 */
final class Cursor implements Closeable {
  static final int WINDOW_BYTES = 256 << 10;

  private final Output output;
  private final long end;
  private long position;

  /** The bytes from {@code position} on, while {@code pin} holds them. Otherwise null. */
  private ByteBuffer window;

  private long pin;
  private boolean released;
  private boolean closed;

  Cursor(Output output, long start, long end) {
    this.output = output;
    this.position = start;
    this.end = end;
  }

  synchronized long remaining() {
    return closed ? 0 : end - position;
  }

  synchronized boolean isClosed() {
    return closed;
  }

  /** Returns how many bytes it copied, or -1 at the end. */
  synchronized int read(byte[] bytes, int offset, int length) throws IOException {
    if (!fill()) {
      return -1;
    }
    int count = Math.min(length, window.remaining());
    window.get(bytes, offset, count);
    return advance(count);
  }

  /** Returns how many bytes the target took. It must not keep the buffer that it is given. */
  synchronized int writeTo(WritableByteChannel target) throws IOException {
    return fill() ? advance(target.write(window)) : 0;
  }

  /** Lets go of the window. Later reads work, and pin nothing past their return. */
  synchronized void release() {
    released = true;
    unpin();
  }

  private void unpin() {
    if (window != null) {
      window = null;
      Native.unpin(pin);
    }
  }

  @Override
  public synchronized void close() {
    closed = true;
    unpin();
  }

  /** Returns whether there are more bytes. */
  private boolean fill() throws IOException {
    if (closed) {
      throw new IOException("blockyard: the reader is closed");
    }
    if (window == null && position < end) {
      // Long reads keep to the boundaries of the engine's checksums, so that none is read twice.
      long boundary = position - position % WINDOW_BYTES + WINDOW_BYTES;
      pin = output.pin(position, end - position <= WINDOW_BYTES ? end : boundary);
      try {
        window = Native.view(pin).asReadOnlyBuffer();
      } finally {
        if (window == null) {
          Native.unpin(pin);
        }
      }
      output.countRead(window.remaining());
    }
    return window != null;
  }

  private int advance(int count) {
    position += count;
    if (released || !window.hasRemaining()) {
      unpin();
    }
    return count;
  }
}
