package blockyard.spark;

import java.io.IOException;
import java.io.OutputStream;
import java.lang.reflect.Field;
import java.nio.ByteBuffer;
import org.apache.spark.serializer.SerializationStream;
import org.apache.spark.serializer.Serializer;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.sql.execution.metric.SQLMetric;
import org.apache.spark.unsafe.Platform;
import scala.reflect.ClassTag;

/**
 * Writes SQL's rows as Spark's {@code UnsafeRowSerializer} does, each after its length, but without
 * that stream's buffer and locks.
 */
final class RowStream extends SerializationStream {
  static final String SERIALIZER = "org.apache.spark.sql.execution.UnsafeRowSerializer";

  private final OutputStream out;
  private final ByteBuffer length = ByteBuffer.allocate(Integer.BYTES);

  /** For rows that lie in Spark's pages. */
  private final byte[] transit = new byte[4096];

  /** Adaptive execution plans by this. It is null if the shuffle has none. */
  private final SQLMetric dataSize;

  RowStream(Serializer serializer, OutputStream out) throws IOException {
    this.out = out;
    try {
      Field field = serializer.getClass().getDeclaredField("dataSize");
      field.setAccessible(true);
      dataSize = (SQLMetric) field.get(serializer);
    } catch (ReflectiveOperationException e) {
      throw new IOException("blockyard: this Spark's row serializer is not a known one", e);
    }
  }

  /** The key is the row's partition, which readers do not need. */
  @Override
  public <T> SerializationStream writeKey(T key, ClassTag<T> type) {
    return this;
  }

  @Override
  public <T> SerializationStream writeObject(T value, ClassTag<T> type) {
    UnsafeRow row = (UnsafeRow) value;
    if (dataSize != null) {
      dataSize.add(row.getSizeInBytes());
    }
    try {
      out.write(length.putInt(0, row.getSizeInBytes()).array());
      row.writeToStream(out, transit);
    } catch (IOException e) {
      Platform.throwException(e);
    }
    return this;
  }

  @Override
  public void flush() {}

  @Override
  public void close() {}
}
