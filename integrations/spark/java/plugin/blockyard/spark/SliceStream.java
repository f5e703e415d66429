package blockyard.spark;

import java.io.IOException;
import java.io.InputStream;
import java.util.Objects;
import java.util.function.Function;
import org.apache.spark.unsafe.Platform;

/**
 * A slice as a stream. For a local task, Spark turns an {@code IOException} here into a fetch
 * failure only if the stream is compressed or encrypted; otherwise it would retry the task on the
 * same bad block until the job failed. So the stream's maker chooses what a failed read throws.
 */
final class SliceStream extends InputStream {
  private final Cursor cursor;
  private final Function<IOException, Exception> failure;

  SliceStream(Cursor cursor, Function<IOException, Exception> failure) {
    this.cursor = cursor;
    this.failure = failure;
  }

  @Override
  public int read() throws IOException {
    byte[] one = new byte[1];
    return read(one, 0, 1) < 0 ? -1 : one[0] & 0xff;
  }

  @Override
  public int read(byte[] bytes, int offset, int length) throws IOException {
    Objects.checkFromIndexSize(offset, length, bytes.length);
    try {
      return length == 0 ? 0 : cursor.read(bytes, offset, length);
    } catch (IOException e) {
      if (!cursor.isClosed()) {
        // To Java a fetch failure is a checked exception, which a stream cannot declare.
        Platform.throwException(failure.apply(e));
      }
      throw e;
    }
  }

  @Override
  public int available() {
    return (int) Math.min(cursor.remaining(), Integer.MAX_VALUE);
  }

  @Override
  public void close() {
    cursor.close();
  }
}
