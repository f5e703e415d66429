package blockyard.spark;

import java.io.IOException;
import java.io.OutputStream;
import java.util.Map;
import java.util.NavigableMap;
import java.util.TreeMap;
import java.util.zip.Checksum;
import org.apache.commons.io.output.CloseShieldOutputStream;
import org.apache.spark.SparkConf;
import org.apache.spark.internal.config.package$;
import org.apache.spark.io.CompressionCodec;
import org.apache.spark.io.CompressionCodec$;
import org.apache.spark.io.LZ4CompressionCodec;
import org.apache.spark.network.shuffle.checksum.ShuffleChecksumHelper;

/** How Spark's settings say that shuffle bytes are compressed and checksummed. */
final class Encoding {
  private static final int[] SHORT_LZ4_BLOCKS = {1 << 10, 4 << 10, 16 << 10};

  /** The codec for frames of up to each size. It is empty if they are not compressed. */
  private final NavigableMap<Integer, CompressionCodec> codecs = new TreeMap<>();

  private final boolean allowsFrames;

  /** Null if Spark's checksums are off. */
  private final String checksumAlgorithm;

  Encoding(SparkConf conf) {
    package$ names = package$.MODULE$;
    boolean joins = true;
    if ((Boolean) conf.get(names.SHUFFLE_COMPRESS())) {
      CompressionCodec codec = CompressionCodec$.MODULE$.createCodec(conf);
      joins = CompressionCodec$.MODULE$.supportsConcatenationOfSerializedStreams(codec);
      codecs.put(Integer.MAX_VALUE, codec);
      // Each LZ4 stream allocates two blocks, which for a short frame costs more than compressing.
      for (int size : codec instanceof LZ4CompressionCodec ? SHORT_LZ4_BLOCKS : new int[0]) {
        codecs.put(size, new LZ4CompressionCodec(
            new SparkConf(false).set("spark.io.compression.lz4.blockSize", size + "b")));
      }
    }
    // Frames are not encrypted, and may wait in a temporary file.
    allowsFrames = joins && !(Boolean) conf.get(names.IO_ENCRYPTION_ENABLED());
    checksumAlgorithm = (Boolean) conf.get(names.SHUFFLE_CHECKSUM_ENABLED())
        ? conf.get(names.SHUFFLE_CHECKSUM_ALGORITHM()) : null;
  }

  /** Whether a partition may be several compressed streams, end to end. */
  boolean allowsFrames() {
    return allowsFrames;
  }

  /** Writes the start of an array as one frame, and leaves {@code out} open. */
  void compress(byte[] bytes, int length, OutputStream out) throws IOException {
    Map.Entry<Integer, CompressionCodec> codec = codecs.ceilingEntry(length);
    if (codec == null) {
      out.write(bytes, 0, length);
      return;
    }
    OutputStream shielded = CloseShieldOutputStream.wrap(out);
    try (OutputStream frame = codec.getValue().compressedOutputStream(shielded)) {
      frame.write(bytes, 0, length);
    }
  }

  /** Null if Spark's checksums are off. */
  Checksum newChecksum() {
    return checksumAlgorithm == null
        ? null : ShuffleChecksumHelper.getChecksumByAlgorithm(checksumAlgorithm);
  }
}
