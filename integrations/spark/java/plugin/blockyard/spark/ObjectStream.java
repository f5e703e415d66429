package blockyard.spark;

import java.io.IOException;
import java.io.NotSerializableException;
import java.io.ObjectOutputStream;
import org.apache.commons.io.output.CountingOutputStream;
import org.apache.spark.serializer.SerializationDebugger$;
import org.apache.spark.serializer.SerializationStream;
import org.apache.spark.unsafe.Platform;
import scala.reflect.ClassTag;

/**
 * Java's serialization of one partition. Such a stream keeps every object alive until it is reset.
 * Spark's own resets only by their number, which with large records and many partitions would fill
 * the heap. This one also resets after each buffer's worth of bytes.
 */
final class ObjectStream extends SerializationStream {
  private final CountingOutputStream counted;
  private final ObjectOutputStream out;
  private final int maxBytes;
  private final int maxObjects;
  private int objects;

  ObjectStream(PartitionBuffers buffers, int maxObjects) throws IOException {
    counted = new CountingOutputStream(buffers);
    out = new ObjectOutputStream(counted);
    maxBytes = buffers.bufferBytes;
    this.maxObjects = maxObjects;
  }

  @Override
  public <T> SerializationStream writeObject(T value, ClassTag<T> type) {
    try {
      out.writeObject(value);
      if (++objects == maxObjects || counted.getByteCount() >= maxBytes) {
        out.reset();
        counted.resetByteCount();
        objects = 0;
      }
    } catch (NotSerializableException e) {
      Platform.throwException(SerializationDebugger$.MODULE$.improveException(value, e));
    } catch (IOException e) {
      Platform.throwException(e);
    }
    return this;
  }

  /** Java's stream holds no bytes between objects. */
  @Override
  public void flush() {}

  @Override
  public void close() {}
}
