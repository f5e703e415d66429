package blockyard.spark;

import java.io.IOException;
import java.nio.channels.WritableByteChannel;
import org.apache.spark.network.util.AbstractFileRegion;

/**
 * A slice on its way to another executor. Netty queues the replies to all requests at once, but
 * drains one at a time, so a connection pins one window however much it has been asked for.
 */
final class SliceRegion extends AbstractFileRegion {
  private final Cursor cursor;
  private final long size;
  private long transferred;

  SliceRegion(Cursor cursor, long size) {
    this.cursor = cursor;
    this.size = size;
  }

  @Override
  public long position() {
    return 0;
  }

  @Override
  public long count() {
    return size;
  }

  @Override
  public synchronized long transferred() {
    return transferred;
  }

  /** An exception closes the connection, since the reply's length has already been sent. */
  @Override
  public synchronized long transferTo(WritableByteChannel target, long position)
      throws IOException {
    if (position != transferred) {
      throw new IOException("blockyard: asked for byte " + position + " after " + transferred);
    }
    int count = cursor.writeTo(target);
    transferred += count;
    return count;
  }

  @Override
  protected void deallocate() {
    cursor.close();
  }
}
