package blockyard.spark;

import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;

/**
 * The methods of the Rust library. Stores, writers and outputs are handles: using one that has been
 * closed is an exception, as is every error and panic. A buffer must be direct, and must not be
 * touched by another thread during the call. Its position and limit are ignored.
 */
final class Native {
  private static boolean loaded;

  private Native() {}

  /** Loads the library from the jar. Unlike a static initializer, it explains every failure. */
  static synchronized void load() throws IOException {
    if (loaded) {
      return;
    }
    String platform = System.getProperty("os.name") + "-" + System.getProperty("os.arch");
    try (InputStream library = Native.class.getResourceAsStream(platform + ".so")) {
      if (library == null) {
        throw new IOException("blockyard: the jar was not built for " + platform);
      }
      Path copy = Files.createTempFile("blockyard", ".so");
      try {
        try (var out = Files.newOutputStream(copy, StandardOpenOption.WRITE)) {
          library.transferTo(out);
        }
        System.load(copy.toAbsolutePath().toString());
      } catch (UnsatisfiedLinkError e) {
        throw new IOException(
            "blockyard: cannot load its library, which needs a java.io.tmpdir without noexec and"
                + " the glibc that it was built with, or a newer one: " + e.getMessage(), e);
      } finally {
        Files.delete(copy);
      }
    }
    loaded = true;
  }

  static native long open(String[] dirs, int shards, long memory, String io, boolean directIo)
      throws IOException;

  static native void stop(long store) throws IOException;

  static native String describe(long store) throws IOException;

  static native String stats(long store) throws IOException;

  static native long begin(long store, int shuffle, long map, int partitions) throws IOException;

  static native void write(
      long store, long writer, int partition, ByteBuffer buffer, int start, int end)
      throws IOException;

  static native long commit(long store, long writer) throws IOException;

  static native long adopt(long store, int shuffle, long map, String file, long[] lengths)
      throws IOException;

  /** Does nothing to a writer that is closed. */
  static native void abort(long store, long writer);

  static native long[] lengths(long store, long output) throws IOException;

  static native long offset(long store, long output, int partition) throws IOException;

  /** Reads the start of a range, at least a byte of it, and keeps that in memory until unpinned. */
  static native long pin(long store, long output, long start, long end) throws IOException;

  /** The pinned bytes themselves. The buffer must never be written, nor used after the unpin. */
  static native ByteBuffer view(long pin) throws IOException;

  static native void unpin(long pin);

  static native void remove(long store, long output) throws IOException;
}
