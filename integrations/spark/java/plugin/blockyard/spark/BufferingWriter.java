package blockyard.spark;

import java.io.IOException;
import java.io.OutputStream;
import java.util.zip.CheckedOutputStream;
import java.util.zip.Checksum;
import org.apache.spark.Partitioner;
import org.apache.spark.ShuffleDependency;
import org.apache.spark.TaskContext;
import org.apache.spark.scheduler.MapStatus;
import org.apache.spark.serializer.JavaSerializer;
import org.apache.spark.serializer.SerializationStream;
import org.apache.spark.serializer.SerializerInstance;
import org.apache.spark.shuffle.ShuffleWriteMetricsReporter;
import org.apache.spark.shuffle.ShuffleWriter;
import org.apache.spark.shuffle.sort.BypassMergeSortShuffleHandle;
import scala.Option;
import scala.Product2;
import scala.collection.Iterator;
import scala.reflect.ClassTag;
import scala.reflect.ClassTag$;

/**
 * Takes the place of Spark's writers. It serializes each record into a buffer for its partition, so
 * it needs neither a file for each partition nor a sort. Spark's readers take its output as it is.
 */
final class BufferingWriter<K, V> extends ShuffleWriter<K, V> {
  private static final ClassTag<Object> ANY = ClassTag$.MODULE$.Object();

  private final Store store;
  private final Encoding encoding;
  private final ShuffleDependency<K, V, ?> shuffle;
  private final MapTask map;
  private final TaskContext task;
  private final ShuffleWriteMetricsReporter metrics;
  private final RowChecksums rowChecksums;
  private long[] lengths;

  BufferingWriter(Store store, Encoding encoding, ShuffleDependency<K, V, ?> shuffle, long mapId,
      TaskContext task, ShuffleWriteMetricsReporter metrics) {
    this.store = store;
    this.encoding = encoding;
    this.shuffle = shuffle;
    this.task = task;
    this.metrics = metrics;
    map = new MapTask(
        shuffle.shuffleId(), mapId, task.partitionId(), shuffle.partitioner().numPartitions());
    rowChecksums = new RowChecksums(shuffle);
  }

  /** However it ends, it leaves nothing but a committed output. */
  @Override
  public void write(Iterator<Product2<K, V>> records) throws IOException {
    try (FrameLog log = new FrameLog(task)) {
      PartitionBuffers buffers = new PartitionBuffers(map.partitions, encoding, log);
      metrics.incRecordsWritten(serialize(records, buffers));
      commit(buffers);
    }
    store.bufferedOutputs.increment();
  }

  private long serialize(Iterator<Product2<K, V>> records, PartitionBuffers buffers)
      throws IOException {
    Partitioner partitioner = shuffle.partitioner();
    SerializerInstance serializer = shuffle.serializer().newInstance();
    // Records that do not depend on those before them can all pass through one stream.
    boolean sharesStream = shuffle.serializer().supportsRelocationOfSerializedObjects();
    SerializationStream[] streams = new SerializationStream[sharesStream ? 1 : map.partitions];
    long count = 0;
    for (; records.hasNext(); count++) {
      Product2<K, V> record = records.next();
      int partition = partitioner.getPartition(record._1());
      buffers.select(partition);
      int index = sharesStream ? 0 : partition;
      if (streams[index] == null) {
        streams[index] = open(serializer, buffers);
      }
      streams[index].writeKey(record._1(), ANY);
      streams[index].writeValue(record._2(), ANY);
      if (sharesStream) {
        streams[index].flush();
      }
      rowChecksums.update(partition, record._1(), record._2());
    }
    for (int index = 0; index < streams.length; index++) {
      if (streams[index] != null) {
        if (!sharesStream) {
          buffers.select(index);
        }
        streams[index].close();
      }
    }
    return count;
  }

  private SerializationStream open(SerializerInstance serializer, PartitionBuffers buffers)
      throws IOException {
    Class<?> type = shuffle.serializer().getClass();
    // Spark's bypass-merge writer has as many streams open, and does not limit them.
    if (type == JavaSerializer.class
        && !(shuffle.shuffleHandle() instanceof BypassMergeSortShuffleHandle)) {
      return new ObjectStream(serializer, buffers);
    }
    // By name, since a job on RDDs need not have SQL's classes.
    return type.getName().equals(RowStream.SERIALIZER)
        ? new RowStream(shuffle.serializer(), buffers) : serializer.serializeStream(buffers);
  }

  private void commit(PartitionBuffers buffers) throws IOException {
    long start = System.nanoTime();
    Checksum checksum = encoding.newChecksum();
    long[] checksums = new long[checksum == null ? 0 : map.partitions];
    try (OutputWriter writer = new OutputWriter(store, map, nanos -> {})) {
      for (int partition = 0; partition < map.partitions; partition++) {
        var target = writer.getPartitionWriter(partition);
        OutputStream out = target.openStream();
        if (checksum == null) {
          buffers.drain(partition, out);
        } else {
          checksum.reset();
          buffers.drain(partition, new CheckedOutputStream(out, checksum));
          checksums[partition] = checksum.getValue();
        }
        metrics.incBytesWritten(target.getNumBytesWritten());
      }
      lengths = writer.commitAllPartitions(checksums).getPartitionLengths();
    }
    metrics.incWriteTime(System.nanoTime() - start);
  }

  @Override
  public Option<MapStatus> stop(boolean success) {
    return Option.apply(success ? rowChecksums.status(store.address, lengths, map.mapId) : null);
  }

  @Override
  public long[] getPartitionLengths() {
    return lengths;
  }
}
