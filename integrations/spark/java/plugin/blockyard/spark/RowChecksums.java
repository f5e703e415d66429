package blockyard.spark;

import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.util.stream.Stream;
import org.apache.spark.ShuffleDependency;
import org.apache.spark.scheduler.MapStatus;
import org.apache.spark.scheduler.MapStatus$;
import org.apache.spark.storage.BlockManagerId;
import org.apache.spark.unsafe.Platform;

/**
 * From Spark 4.1 on, a map task can report a checksum of its rows that ignores their order. By it
 * the scheduler notices that a rerun gave other rows, and reruns what read the first ones. Earlier
 * versions lack these methods, so they are looked up.
 */
final class RowChecksums {
  private static final Class<?> TYPE = type();
  private static final MethodHandle OF_SHUFFLE = find(ShuffleDependency.class, "rowBasedChecksums");
  private static final MethodHandle UPDATE = find(TYPE, "update");
  private static final MethodHandle COMBINE = find(TYPE, "getAggregatedChecksumValue");
  private static final MethodHandle STATUS = find(MapStatus$.class, "apply");

  /** One for each partition, or none. */
  private final Object[] checksums;

  RowChecksums(ShuffleDependency<?, ?, ?> shuffle) {
    try {
      checksums = TYPE == null ? new Object[0] : (Object[]) OF_SHUFFLE.invoke(shuffle);
    } catch (Throwable e) {
      throw rethrow(e);
    }
  }

  void update(int partition, Object key, Object value) {
    try {
      if (checksums.length > 0) {
        UPDATE.invokeExact(checksums[partition], key, value);
      }
    } catch (Throwable e) {
      throw rethrow(e);
    }
  }

  /** What the task tells the scheduler. */
  MapStatus status(BlockManagerId address, long[] lengths, long mapId) {
    if (TYPE == null) {
      return MapStatus$.MODULE$.apply(address, lengths, mapId);
    }
    try {
      long combined = (long) COMBINE.invoke((Object) checksums);
      return (MapStatus) STATUS.invoke(MapStatus$.MODULE$, address, lengths, mapId, combined);
    } catch (Throwable e) {
      throw rethrow(e);
    }
  }

  private static Class<?> type() {
    try {
      return Class.forName("org.apache.spark.shuffle.checksum.RowBasedChecksum");
    } catch (ClassNotFoundException e) {
      return null;
    }
  }

  /** The one public method of this name, with Object for each of its classes. */
  private static MethodHandle find(Class<?> owner, String name) {
    if (TYPE == null) {
      return null;
    }
    try {
      MethodHandle method = MethodHandles.publicLookup().unreflect(Stream.of(owner.getMethods())
          .filter(it -> it.getName().equals(name)).findAny().orElseThrow());
      return method.asType(method.type().erase());
    } catch (IllegalAccessException e) {
      throw rethrow(e);
    }
  }

  private static AssertionError rethrow(Throwable cause) {
    Platform.throwException(cause);
    return new AssertionError(cause);
  }
}
