package blockyard.spark;

import java.io.IOException;
import java.util.Arrays;
import java.util.Objects;
import org.apache.spark.shuffle.FetchFailedException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** One attempt's committed output. It gives that attempt's bytes or an exception. */
final class Output {
  private static final Logger LOG = LoggerFactory.getLogger(Output.class);

  private final Store store;
  private final MapTask map;
  private final long handle;

  /**
   * Why a read failed. All that a remote reader learns from that is that its connection broke, so
   * this is kept for its retry. It also lets a recomputed output with the same id take this place.
   */
  private volatile IOException failure;

  private boolean removed;

  Output(Store store, MapTask map, long handle) {
    this.store = store;
    this.map = map;
    this.handle = handle;
  }

  long[] lengths() throws IOException {
    return Arrays.copyOf(Native.lengths(store.handle, handle), map.partitions);
  }

  /** The reduce partitions from {@code start} up to, but not including, {@code end}. */
  Slice partitions(int start, int end) throws IOException {
    Objects.checkFromToIndex(start, end, map.partitions);
    return slice(start, end);
  }

  /** Spark's checksum of each partition, as in its checksum file. Empty if it computed none. */
  Slice checksums() throws IOException {
    return slice(map.partitions, map.partitions + 1);
  }

  private Slice slice(int start, int end) throws IOException {
    if (failure != null) {
      throw new IOException(failure.getMessage(), failure);
    }
    return new Slice(this, start,
        Native.offset(store.handle, handle, start), Native.offset(store.handle, handle, end));
  }

  /** See {@link Native#pin}. */
  long pin(long start, long end) throws IOException {
    try {
      return Native.pin(store.handle, handle, start, end);
    } catch (IOException e) {
      failure = e;
      throw e;
    }
  }

  void countRead(int bytes) {
    store.bytesRead.add(bytes);
  }

  boolean hasFailed() {
    return failure != null;
  }

  /** Creating it marks the current task, so Spark sees it even if a deserializer wraps it. */
  FetchFailedException fetchFailure(int reduceId, IOException cause) {
    return new FetchFailedException(
        store.address, map.shuffleId, map.mapId, map.mapIndex, reduceId, cause.getMessage(), cause);
  }

  /** A failure is only logged, so that the rest of a shuffle is still freed. */
  synchronized void remove() {
    if (removed) {
      return;
    }
    removed = true;
    try {
      Native.remove(store.handle, handle);
    } catch (IOException e) {
      LOG.warn("Cannot remove {}", map.blockId(), e);
    }
  }
}
