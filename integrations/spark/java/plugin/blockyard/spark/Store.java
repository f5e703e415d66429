package blockyard.spark;

import java.io.Closeable;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.LongAdder;
import org.apache.spark.storage.BlockManagerId;
import org.apache.spark.storage.ShuffleDataBlockId;

/** An executor's engine, and the map outputs committed to it. */
final class Store implements Closeable {
  /** Makes an attempt's bytes a block, and returns the handle of that output. */
  interface Commit {
    long run() throws IOException;
  }

  final long handle;

  /** This executor, as a fetch failure names it. */
  final BlockManagerId address;

  final LongAdder bufferedOutputs = new LongAdder();
  final LongAdder singleFetches = new LongAdder();
  final LongAdder batchFetches = new LongAdder();
  final LongAdder bytesRead = new LongAdder();

  /** A block is committed and removed only inside {@code compute}, so the two never disagree. */
  private final Map<ShuffleDataBlockId, Output> outputs = new ConcurrentHashMap<>();

  Store(Settings settings, String[] dirs, BlockManagerId address) throws IOException {
    Native.load();
    this.address = address;
    handle = Native.open(dirs, settings.shards, settings.memory, settings.io, settings.directIo);
  }

  /** Commits unless another attempt's output stands, and returns the one that does. */
  Output commit(MapTask map, Commit commit) throws IOException {
    try {
      return outputs.compute(map.blockId(), (id, earlier) -> {
        if (earlier != null && !earlier.hasFailed()) {
          return earlier;
        }
        if (earlier != null) {
          earlier.remove();
        }
        try {
          return new Output(this, map, commit.run());
        } catch (IOException e) {
          throw new UncheckedIOException(e);
        }
      });
    } catch (UncheckedIOException e) {
      throw e.getCause();
    }
  }

  Output find(int shuffleId, long mapId) throws IOException {
    ShuffleDataBlockId id = MapTask.blockId(shuffleId, mapId);
    Output output = outputs.get(id);
    if (output == null) {
      throw new IOException("blockyard: executor " + address.executorId() + " has no " + id);
    }
    return output;
  }

  void remove(int shuffleId, long mapId) {
    outputs.compute(MapTask.blockId(shuffleId, mapId), (id, output) -> {
      if (output != null) {
        output.remove();
      }
      return null;
    });
  }

  Map<String, Long> stats() throws IOException {
    Map<String, Long> stats = new LinkedHashMap<>();
    for (String line : Native.stats(handle).split("\n")) {
      String[] parts = line.split("=");
      stats.put(parts[0], Long.valueOf(parts[1]));
    }
    stats.put("bufferedOutputs", bufferedOutputs.sum());
    stats.put("singleFetches", singleFetches.sum());
    stats.put("batchFetches", batchFetches.sum());
    stats.put("bytesRead", bytesRead.sum());
    return stats;
  }

  /** Deletes the store. Readers and writers that are still open fail from here on. */
  @Override
  public void close() throws IOException {
    Native.stop(handle);
  }
}
