package blockyard.spark;

import java.io.File;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.Arrays;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.shuffle.IndexShuffleBlockResolver;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockManager;
import org.apache.spark.storage.ShuffleBlockBatchId;
import org.apache.spark.storage.ShuffleBlockId;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import scala.Option;

/** Answers Spark's requests for shuffle blocks, local and remote, from the store that it owns. */
final class Resolver extends ResolverBase {
  private static final Logger LOG = LoggerFactory.getLogger(Resolver.class);

  private final Settings settings;

  /** The files that have been written for a diagnosis, by map output. */
  private final Map<BlockId, Path> checksumFiles = new ConcurrentHashMap<>();

  /** Null until it is needed, so a driver that runs no tasks never loads the native library. */
  private volatile Store store;

  private boolean stopped;

  private Resolver(SparkConf conf) {
    super(conf);
    settings = new Settings(conf);
  }

  private Resolver(SparkConf conf, Map<?, ?> tasksByShuffle) {
    super(conf, tasksByShuffle);
    settings = new Settings(conf);
  }

  /** Calls whichever constructor this Spark has. */
  static Resolver create(SparkConf conf) {
    try {
      IndexShuffleBlockResolver.class.getConstructor(SparkConf.class, BlockManager.class);
    } catch (NoSuchMethodException e) {
      return new Resolver(conf, Map.of());
    }
    return new Resolver(conf);
  }

  Store store() throws IOException {
    Store open = store;
    return open != null ? open : open();
  }

  private synchronized Store open() throws IOException {
    if (stopped) {
      throw new IOException("blockyard: the store has stopped");
    }
    if (store == null) {
      SparkEnv env = SparkEnv.get();
      // Beside Spark's own folders: it has dropped the local dirs that do not work, and the next
      // executor to use these dirs sweeps up after one that was killed.
      String[] dirs = Arrays.stream(env.blockManager().diskBlockManager().localDirs())
          .map(File::getParent).distinct().toArray(String[]::new);
      store = new Store(settings, dirs, env.blockManager().shuffleServerId());
      LOG.info("Shuffle output goes to {}; {}", Native.describe(store.handle), settings);
      env.metricsSystem().registerSource(new Metrics(store));
    }
    return store;
  }

  /** Spark turns any exception from here into a fetch failure, for local and remote tasks alike. */
  @Override
  public ManagedBuffer getBlockData(BlockId id, Option<String[]> dirs) {
    try {
      Store open = store();
      if (id instanceof ShuffleBlockId) {
        ShuffleBlockId block = (ShuffleBlockId) id;
        open.singleFetches.increment();
        return open.find(block.shuffleId(), block.mapId())
            .partitions(block.reduceId(), block.reduceId() + 1);
      }
      if (id instanceof ShuffleBlockBatchId) {
        ShuffleBlockBatchId batch = (ShuffleBlockBatchId) id;
        open.batchFetches.increment();
        return open.find(batch.shuffleId(), batch.mapId())
            .partitions(batch.startReduceId(), batch.endReduceId());
      }
      throw new IllegalArgumentException("blockyard does not serve " + id);
    } catch (IOException e) {
      throw new UncheckedIOException(e.getMessage(), e);
    }
  }

  /** Spark wants this file only to diagnose a block that fails to decode; it is written then. */
  @Override
  public File getChecksumFile(int shuffleId, long mapId, String algorithm, Option<String[]> dirs) {
    File file = super.getChecksumFile(shuffleId, mapId, algorithm, dirs);
    try {
      byte[] checksums = store().find(shuffleId, mapId).checksums().nioByteBuffer().array();
      Path written = Files.write(createTempFile(file).toPath(), checksums);
      Files.move(written, file.toPath(), StandardCopyOption.ATOMIC_MOVE);
      checksumFiles.put(MapTask.blockId(shuffleId, mapId), file.toPath());
    } catch (IOException e) {
      LOG.warn("Cannot write {} for a diagnosis", file, e);
    }
    return file;
  }

  @Override
  public void removeDataByMap(int shuffleId, long mapId) {
    Store open = store;
    if (open != null) {
      open.remove(shuffleId, mapId);
    }
    Path checksums = checksumFiles.remove(MapTask.blockId(shuffleId, mapId));
    if (checksums != null && !checksums.toFile().delete()) {
      LOG.warn("Cannot delete {}", checksums);
    }
  }

  @Override
  public synchronized void stop() {
    Store open = store;
    stopped = true;
    store = null;
    try {
      if (open != null) {
        open.close();
      }
    } catch (IOException e) {
      LOG.warn("The store did not stop cleanly", e);
    }
  }
}
