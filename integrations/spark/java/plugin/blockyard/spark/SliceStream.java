package blockyard.spark;

import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.util.Objects;
import java.util.function.Function;
import org.apache.spark.shuffle.FetchFailedException;
import org.apache.spark.unsafe.Platform;

/**
 * A slice on its way to a local task. Spark turns an {@code IOException} here into a fetch failure
 * only if the stream is compressed or encrypted; otherwise it would retry the task on the same bad
 * block until the job failed. So this throws the fetch failure itself.
 */
final class SliceStream extends InputStream {
  private final Cursor cursor;
  private final Function<IOException, FetchFailedException> fetchFailure;
  private boolean closed;

  SliceStream(Cursor cursor, Function<IOException, FetchFailedException> fetchFailure) {
    this.cursor = cursor;
    this.fetchFailure = fetchFailure;
  }

  @Override
  public synchronized int read() throws IOException {
    ByteBuffer window = window();
    return window.hasRemaining() ? window.get() & 0xff : -1;
  }

  @Override
  public synchronized int read(byte[] bytes, int offset, int length) throws IOException {
    Objects.checkFromIndexSize(offset, length, bytes.length);
    if (length == 0) {
      return 0;
    }
    ByteBuffer window = window();
    int count = Math.min(length, window.remaining());
    window.get(bytes, offset, count);
    return count == 0 ? -1 : count;
  }

  @Override
  public synchronized int available() {
    return closed ? 0 : (int) Math.min(cursor.remaining(), Integer.MAX_VALUE);
  }

  @Override
  public synchronized void close() {
    closed = true;
    cursor.close();
  }

  private ByteBuffer window() throws IOException {
    if (closed) {
      throw new IOException("blockyard: the stream is closed");
    }
    try {
      return cursor.window();
    } catch (IOException e) {
      // To Java it is a checked exception, which a stream cannot declare.
      Platform.throwException(fetchFailure.apply(e));
      throw e;
    }
  }
}
