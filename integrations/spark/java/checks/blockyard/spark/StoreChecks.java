package blockyard.spark;

import static blockyard.spark.Checks.check;
import static blockyard.spark.Checks.expect;
import static blockyard.spark.Checks.expectEqual;
import static blockyard.spark.Checks.expectFailure;
import static blockyard.spark.Fixtures.MIB;
import static blockyard.spark.Fixtures.noise;

import io.netty.buffer.ByteBuf;
import io.netty.buffer.ByteBufAllocator;
import io.netty.handler.stream.ChunkedStream;
import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.io.RandomAccessFile;
import java.nio.ByteBuffer;
import java.nio.channels.Channels;
import java.nio.channels.Pipe;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.spark.FetchFailed;
import org.apache.spark.shuffle.FetchFailedException;
import org.apache.spark.storage.BlockManagerId;
import scala.Option;

/** The plugin's classes and the native library, without a running Spark. */
final class StoreChecks {
  private static final int SHUFFLE = 3;
  private static final int MAP_INDEX = 5;
  private static final long[] NO_CHECKSUMS = {};

  private StoreChecks() {}

  /** Only a debug build of the library has this. */
  private static native void panic() throws IOException;

  static void run(boolean full) {
    check("every run of partitions reads back, in each way and from each tier", () -> {
      everyRun("spark.blockyard.memory=64m", "spark.blockyard.shards=3");
      everyRun("spark.blockyard.memory=1m", "spark.blockyard.io=blocking");
      everyRun("spark.blockyard.memory=0", "spark.blockyard.directIo=true");
    });
    check("a small spill is copied, and a large one moved in", StoreChecks::spills);
    check("a slice reads nothing until consumed, and pins until released", StoreChecks::laziness);
    check("pinned bytes outlive their output and their store", StoreChecks::pins);
    check("a reader's own thread reads the disk", StoreChecks::ownThread);
    check("the first attempt wins, and its slices never read another", StoreChecks::attempts);
    check("a lost file is a fetch failure, and the output can be replaced", StoreChecks::loss);
    check("panics, misuse and engine errors are exceptions", StoreChecks::misuse);
    check("stopping under readers and writers fails them cleanly", StoreChecks::stopUnderLoad);
    if (full) {
      check("a partition may pass 2 GiB", StoreChecks::hugePartition);
    }
  }

  private static Store open(String... settings) throws IOException {
    BlockManagerId address = BlockManagerId.apply("7", "127.0.0.1", 1, Option.empty());
    return new Store(new Settings(Fixtures.stock(settings)), Fixtures.LOCAL_DIRS, address);
  }

  private static OutputWriter begin(Store store, long map, int partitions) throws IOException {
    return new OutputWriter(store, new MapTask(SHUFFLE, map, MAP_INDEX, partitions), nanos -> {});
  }

  private static OutputWriter fill(Store store, long map, int... sizes) throws IOException {
    OutputWriter writer = begin(store, map, sizes.length);
    for (int partition = 0; partition < sizes.length; partition++) {
      writer.getPartitionWriter(partition).openStream().write(noise(partition, sizes[partition]));
    }
    return writer;
  }

  private static long[] commit(OutputWriter writer) throws IOException {
    return writer.commitAllPartitions(NO_CHECKSUMS).getPartitionLengths();
  }

  private static byte[] streamed(Slice slice) throws IOException {
    try (InputStream in = slice.createInputStream()) {
      return in.readAllBytes();
    }
  }

  /** Through a pipe, which like a socket takes only part of what it is offered. */
  private static byte[] sent(Slice slice) throws IOException {
    SliceRegion region = slice.convertToNetty();
    ByteBuffer received = ByteBuffer.allocate((int) slice.size());
    Pipe pipe = Pipe.open();
    try (Pipe.SinkChannel sink = pipe.sink(); Pipe.SourceChannel source = pipe.source()) {
      sink.configureBlocking(false);
      while (received.hasRemaining()) {
        region.transferTo(sink, region.transferred());
        source.read(received);
      }
      expectEqual(region.count(), region.transferred());
    } finally {
      region.release();
    }
    return received.array();
  }

  /** As Netty takes it for TLS. */
  private static byte[] chunked(Slice slice) throws Exception {
    ChunkedStream chunks = (ChunkedStream) slice.convertToNettyForSsl();
    ByteArrayOutputStream received = new ByteArrayOutputStream();
    while (!chunks.isEndOfInput()) {
      ByteBuf chunk = chunks.readChunk(ByteBufAllocator.DEFAULT);
      chunk.readBytes(received, chunk.readableBytes()).release();
    }
    chunks.close();
    return received.toByteArray();
  }

  private static void everyRun(String... settings) throws Exception {
    int[] sizes = {0, 1, Buffers.SIZE, 0, 5 * MIB + 3, 70_000, 0};
    long[] lengths = Arrays.stream(sizes).asLongStream().toArray();
    long[] checksums = {7, 6, 5, 4, 3, 2, 1};
    try (Store store = open(settings)) {
      expectEqual(lengths,
          fill(store, 0, sizes).commitAllPartitions(checksums).getPartitionLengths());
      // Each partition has an offset and a checksum, and the checksums have an offset.
      expectEqual(Arrays.stream(lengths).sum() + 16 * sizes.length + 8,
          store.stats().get("memoryBytes") + store.stats().get("diskBytes"));
      Output output = store.find(SHUFFLE, 0);
      expectEqual(6L, output.checksums().nioByteBuffer().getLong(8));
      expectFailure(IndexOutOfBoundsException.class, "", () -> output.partitions(7, 8));

      OutputWriter copy = begin(store, 1, sizes.length);
      InputStream whole = output.partitions(0, 7).createInputStream();
      copy.copyPartitions(Channels.newChannel(whole), lengths);
      expectEqual(lengths, commit(copy));
      for (int start = 0; start < sizes.length; start++) {
        ByteArrayOutputStream expected = new ByteArrayOutputStream();
        for (int end = start + 1; end <= sizes.length; end++) {
          expected.write(noise(end - 1, sizes[end - 1]));
          expectEqual(expected.toByteArray(), streamed(output.partitions(start, end)));
          expectEqual(expected.toByteArray(), chunked(output.partitions(start, end)));
          expectEqual(expected.toByteArray(), sent(store.find(SHUFFLE, 1).partitions(start, end)));
        }
      }
    }
  }

  private static void spills() throws IOException {
    try (Store store = open()) {
      for (int size : new int[] {MIB, 5 * MIB}) {
        SpillWriter writer = new SpillWriter(
            store, partitions -> new MapTask(SHUFFLE, size, MAP_INDEX, partitions), nanos -> {});
        Path spill = Files.write(Path.of(Fixtures.LOCAL_DIRS[0], "spill"), noise(0, size));
        long[] lengths = {1, 0, size - 1};
        writer.transferMapSpillFile(spill.toFile(), lengths.clone(), new long[] {7, 8, 9});
        expectEqual(size == MIB, Files.exists(spill));

        long[] late = {size, 0, 0};
        Files.write(spill, noise(1, size));
        writer.transferMapSpillFile(spill.toFile(), late, NO_CHECKSUMS);
        expectEqual(lengths, late);
        Output output = store.find(SHUFFLE, size);
        expectEqual(noise(0, size), streamed(output.partitions(0, 3)));
        expectEqual(9L, output.checksums().nioByteBuffer().getLong(16));
        Files.delete(spill);
      }
    }
  }

  private static void laziness() throws Exception {
    try (Store store = open()) {
      commit(fill(store, 0, MIB));
      Slice slice = store.find(SHUFFLE, 0).partitions(0, 1);
      SliceRegion region = slice.convertToNetty();
      InputStream in = slice.createInputStream();
      expectEqual(0L, store.stats().get("bytesRead"));
      expectEqual(noise(0, 1)[0] & 0xff, in.read());
      expectEqual((long) Cursor.WINDOW_BYTES, store.stats().get("bytesRead"));

      slice.release();
      expectEqual(noise(0, 2)[1] & 0xff, in.read());

      // Only this stream holds the output, since the first has been released.
      expectEqual(noise(0, 1)[0] & 0xff, slice.createInputStream().read());
      store.remove(SHUFFLE, 0);
      expect(store.stats().get("memoryUsed") >= MIB, "the stream reads a copy");
      slice.release();
      Cluster.await("the memory is freed", () -> store.stats().get("memoryUsed") == 0);
      expectFailure(FetchFailedException.class, "has been removed", in::readAllBytes);
      expectFailure(IOException.class, "has been removed",
          () -> region.transferTo(Channels.newChannel(OutputStream.nullOutputStream()), 0));
      in.close();
      in.close();
      expectFailure(IOException.class, "closed", in::read);
    }
  }

  private static void pins() throws IOException {
    int size = 100_000;
    for (String memory : List.of("spark.blockyard.memory=64m", "spark.blockyard.memory=0")) {
      InputStream in;
      try (Store store = open(memory)) {
        commit(fill(store, 0, size));
        in = store.find(SHUFFLE, 0).partitions(0, 1).createInputStream();
        expect(in.read() >= 0, "it is empty");
        store.remove(SHUFFLE, 0);
        commit(fill(store, 1, 0, size));
        expectEqual(noise(1, size), streamed(store.find(SHUFFLE, 1).partitions(1, 2)));
      }
      expectEqual(Arrays.copyOfRange(noise(0, size), 1, size), in.readAllBytes());
    }
  }

  private static void ownThread() throws IOException {
    try (Store store = open("spark.blockyard.memory=0")) {
      for (int size : new int[] {5 * MIB, MIB}) {
        commit(fill(store, size, size));
        Slice slice = store.find(SHUFFLE, size).partitions(0, 1);
        // The shard opens the files, at the first read.
        streamed(slice);
        long before = bytesReadByThisThread();
        expectEqual(noise(0, size), streamed(slice));
        expect(bytesReadByThisThread() - before >= size, "a shard read it");
      }
    }
  }

  private static long bytesReadByThisThread() throws IOException {
    return Long.parseLong(Files.readString(Path.of("/proc/thread-self/io")).split("\\s")[1]);
  }

  private static void attempts() throws IOException {
    try (Store store = open()) {
      OutputWriter slow = fill(store, 0, 5 * MIB, 10);
      expectEqual(new long[] {10, 20}, commit(fill(store, 0, 10, 20)));
      expectEqual(new long[] {10, 20}, commit(slow));
      Slice early = store.find(SHUFFLE, 0).partitions(1, 2);
      expectEqual(noise(1, 20), streamed(early));

      store.remove(SHUFFLE, 0);
      expectFailure(IOException.class, "7 has no shuffle_3_0_0.data", () -> store.find(SHUFFLE, 0));
      commit(fill(store, 0, 20, 10));
      expectFailure(FetchFailedException.class, "has been removed", () -> streamed(early));
      expectEqual(noise(1, 10), streamed(store.find(SHUFFLE, 0).partitions(1, 2)));
      expectEqual(0L, store.stats().get("openWriters"));
    }
  }

  private static void loss() throws IOException {
    try (Store store = open("spark.blockyard.memory=0")) {
      commit(fill(store, 0, 1, 5 * MIB));
      try (RandomAccessFile file = new RandomAccessFile(Fixtures.largeOutputs().get(0), "rw")) {
        file.setLength(MIB);
      }
      Output output = store.find(SHUFFLE, 0);
      var reason = (FetchFailed) expectFailure(FetchFailedException.class,
          "shuffle_3_0_0.data", () -> streamed(output.partitions(1, 2))).toTaskFailedReason();
      expectEqual(List.of(store.address, SHUFFLE, MAP_INDEX, 1),
          List.of(reason.bmAddress(), reason.shuffleId(), reason.mapIndex(), reason.reduceId()));
      expectFailure(IOException.class, ".blk", () -> output.partitions(0, 1));

      commit(fill(store, 0, 1, 5 * MIB));
      expectEqual(noise(1, 5 * MIB), sent(store.find(SHUFFLE, 0).partitions(1, 2)));
    }
  }

  private static void misuse() throws IOException {
    try (Store store = open()) {
      expectFailure(IOException.class, "panicked: as the test asked", StoreChecks::panic);

      long writer = Native.begin(store.handle, SHUFFLE, 0, 2);
      ByteBuffer direct = ByteBuffer.allocateDirect(8);
      for (ByteBuffer other : Arrays.asList(ByteBuffer.allocate(8), null)) {
        expectFailure(IOException.class, "not a direct buffer",
            () -> Native.write(store.handle, writer, 0, other, 0, 1));
      }
      for (int length : new int[] {-1, 9}) {
        expectFailure(IOException.class, "do not fit",
            () -> Native.write(store.handle, writer, 0, direct, 0, length));
      }
      expectFailure(IOException.class, "still open",
          () -> Native.write(store.handle, writer, 2, direct, 0, 8));
      long output = Native.commit(store.handle, writer);
      expectFailure(IOException.class, "closed", () -> Native.commit(store.handle, writer));
      expectFailure(IOException.class, "not within",
          () -> Native.pin(store.handle, output, 0, 8));
      expectFailure(IOException.class, "no longer pinned", () -> Native.view(output));
      expectFailure(IOException.class, "the limit", () -> begin(store, 1, 1 << 24));

      OutputWriter aborted = fill(store, 1, 5 * MIB);
      aborted.abort(new Exception());
      expectFailure(IOException.class, "closed", () -> commit(aborted));
      try (OutputWriter cutShort = begin(store, 1, 1)) {
        expectFailure(IOException.class, "ends in partition 0", () -> cutShort.copyPartitions(
            Channels.newChannel(new ByteArrayInputStream(new byte[3])), new long[] {4}));
      }
      expectEqual(1L, store.stats().get("mapOutputs"));
    }
    expectFailure(IOException.class, "memory budget", () -> open("spark.blockyard.memory=1p"));
  }

  private static void stopUnderLoad() throws Exception {
    Store store = open("spark.blockyard.memory=16m", "spark.blockyard.shards=2");
    OutputWriter unfinished = fill(store, 0, 9 * MIB);
    AtomicInteger maps = new AtomicInteger();
    ExecutorService threads = Executors.newFixedThreadPool(4);
    List<Future<?>> users = new ArrayList<>();
    for (int size : new int[] {100, 100_000, MIB, 5 * MIB}) {
      users.add(threads.submit(() -> expectFailure(Exception.class, "stopped", () -> {
        while (true) {
          int map = maps.incrementAndGet();
          commit(fill(store, map, size));
          expectEqual(noise(0, size), streamed(store.find(SHUFFLE, map).partitions(0, 1)));
        }
      })));
    }
    Cluster.await("outputs spill", () -> store.stats().get("spills") > 20);
    store.close();
    threads.shutdown();
    for (Future<?> user : users) {
      user.get();
    }
    expectFailure(IOException.class, "stopped", () -> commit(unfinished));
    expect(Fixtures.storeMarkers().isEmpty(), "a store's folder is left");
  }

  private static void hugePartition() throws IOException {
    byte[] piece = noise(0, MIB + 1);
    int pieces = 2100;
    try (Store store = open()) {
      OutputWriter writer = begin(store, 0, 2);
      OutputStream out = writer.getPartitionWriter(0).openStream();
      for (int n = 0; n < pieces; n++) {
        out.write(piece);
      }
      writer.getPartitionWriter(1).openStream().write(42);
      expectEqual(new long[] {(long) pieces * piece.length, 1}, commit(writer));
      try (InputStream in = store.find(SHUFFLE, 0).partitions(0, 2).createInputStream()) {
        for (int n = 0; n < pieces; n++) {
          expectEqual(piece, in.readNBytes(piece.length));
        }
        expectEqual(new byte[] {42}, in.readAllBytes());
      }
    }
  }
}
