package blockyard.spark;

import java.io.IOException;
import java.io.ObjectStreamConstants;
import java.io.OutputStream;
import org.apache.spark.serializer.SerializationStream;
import org.apache.spark.serializer.SerializerInstance;
import org.apache.spark.unsafe.Platform;
import scala.reflect.ClassTag;

/**
 * Java's serialization of one partition among many. Spark's stream keeps its last hundred objects
 * alive, and large ones in every partition would fill the heap. So it is replaced after each
 * buffer's worth of bytes. A reset in place of the new one's header joins the two for readers.
 */
final class ObjectStream extends SerializationStream {
  private final SerializerInstance serializer;
  private final PartitionBuffers buffers;
  private SerializationStream current;
  private long written;
  private boolean dropsHeader;

  private final OutputStream sink = new OutputStream() {
    @Override
    public void write(int value) throws IOException {
      write(new byte[] {(byte) value}, 0, 1);
    }

    @Override
    public void write(byte[] bytes, int offset, int length) throws IOException {
      if (!dropsHeader) {
        buffers.write(bytes, offset, length);
        written += length;
      }
    }
  };

  ObjectStream(SerializerInstance serializer, PartitionBuffers buffers) {
    this.serializer = serializer;
    this.buffers = buffers;
    current = serializer.serializeStream(sink);
  }

  @Override
  public <T> SerializationStream writeObject(T value, ClassTag<T> type) {
    current.writeObject(value, type);
    if (written >= buffers.bufferBytes) {
      renew();
    }
    return this;
  }

  private void renew() {
    current.close();
    try {
      buffers.write(ObjectStreamConstants.TC_RESET);
    } catch (IOException e) {
      Platform.throwException(e);
    }
    dropsHeader = true;
    current = serializer.serializeStream(sink);
    current.flush();
    dropsHeader = false;
    written = 0;
  }

  @Override
  public void flush() {
    current.flush();
  }

  @Override
  public void close() {
    current.close();
  }
}
