package blockyard.spark;

import static org.apache.spark.unsafe.Platform.BYTE_ARRAY_OFFSET;

import java.io.BufferedOutputStream;
import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.io.RandomAccessFile;
import java.nio.file.Files;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.memory.MemoryConsumer;
import org.apache.spark.memory.SparkOutOfMemoryError;
import org.apache.spark.memory.TaskMemoryManager;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.unsafe.memory.MemoryBlock;

/**
 * A map task's compressed frames, in the order they were made. They lie in the task's execution
 * memory until Spark refuses more or wants it back, and in a temporary file from then on.
 *
 * <p>Spark asks for memory back on any of the task's threads, with the task's memory manager
 * locked. So that is the lock here too; a second one could deadlock with it.
 */
final class FrameLog extends OutputStream {
  private static final int COPY_BYTES = 64 << 10;

  /**
   * Spark's own pages have up to 64 MiB, which takes a short task long to clear. And from 512 KiB
   * on, each new array can make the G1 collector mark the whole heap.
   */
  private static final long MAX_PAGE_BYTES = 256 << 10;

  /** An eighth of what Spark allows a task. */
  private static final int MAX_PAGES = 1024;

  private final TaskContext task;
  private final TaskMemoryManager memory;
  private final long pageBytes;
  private final Pages pages;
  private long size;

  /** These are null until the log has moved to a file. */
  private File file;
  private OutputStream appender;
  private RandomAccessFile reader;

  private byte[] transit;

  FrameLog(TaskContext task) {
    this.task = task;
    memory = task.taskMemoryManager();
    pageBytes = Math.min(MAX_PAGE_BYTES, memory.pageSizeBytes());
    pages = new Pages();
  }

  long size() {
    return size;
  }

  @Override
  public void write(int value) throws IOException {
    write(new byte[] {(byte) value}, 0, 1);
  }

  @Override
  public void write(byte[] bytes, int offset, int length) throws IOException {
    synchronized (memory) {
      if (appender == null && !pages.reserve(size + length)) {
        moveToFile();
      }
      if (appender == null) {
        pages.transfer(size, bytes, offset, length, true);
      } else {
        appender.write(bytes, offset, length);
      }
      size += length;
    }
  }

  /** Copies out a range of the log. Nothing may be appended afterwards. */
  void copy(long start, long end, OutputStream out) throws IOException {
    synchronized (memory) {
      if (transit == null) {
        transit = new byte[COPY_BYTES];
      }
      for (long position = start; position < end; position += COPY_BYTES) {
        int count = (int) Math.min(COPY_BYTES, end - position);
        if (reader == null) {
          pages.transfer(position, transit, 0, count, false);
        } else {
          appender.flush();
          reader.seek(position);
          reader.readFully(transit, 0, count);
        }
        out.write(transit, 0, count);
      }
    }
  }

  @Override
  public void close() throws IOException {
    synchronized (memory) {
      pages.free();
      if (file != null) {
        task.taskMetrics().incDiskBytesSpilled(size);
        try {
          if (reader != null) {
            reader.close();
          }
        } finally {
          Files.deleteIfExists(file.toPath());
        }
      }
    }
  }

  /** If it fails, the log is still whole in memory. */
  private void moveToFile() throws IOException {
    if (appender != null) {
      return;
    }
    if (file == null) {
      file = SparkEnv.get().blockManager().diskBlockManager().createTempShuffleBlock()._2();
    }
    RandomAccessFile opened = new RandomAccessFile(file, "rw");
    try {
      OutputStream out = new BufferedOutputStream(new FileOutputStream(opened.getFD()), COPY_BYTES);
      copy(0, size, out);
      appender = out;
      reader = opened;
    } finally {
      if (reader == null) {
        opened.close();
      }
    }
    task.taskMetrics().incMemoryBytesSpilled(size);
    pages.free();
  }

  /** The log's memory, as Spark accounts for it. */
  private final class Pages extends MemoryConsumer {
    private final List<MemoryBlock> blocks = new ArrayList<>();

    Pages() {
      super(memory, pageBytes, memory.getTungstenMemoryMode());
    }

    /** Returns whether the log may stay in memory, and grow to this size there. */
    boolean reserve(long bytes) {
      if (bytes > MAX_PAGES * pageBytes) {
        return false;
      }
      try {
        // Asking for a page can spill the log.
        while (appender == null && blocks.size() * pageBytes < bytes) {
          blocks.add(allocatePage(pageBytes));
        }
      } catch (SparkOutOfMemoryError refused) {
        return false;
      } finally {
        if (appender != null) {
          free();
        }
      }
      return appender == null;
    }

    void transfer(long position, byte[] bytes, int offset, int length, boolean isWrite) {
      Objects.checkFromIndexSize(offset, length, bytes.length);
      for (int done = 0; done < length; ) {
        MemoryBlock page = blocks.get((int) ((position + done) / pageBytes));
        long within = (position + done) % pageBytes;
        int count = (int) Math.min(length - done, pageBytes - within);
        long inPage = page.getBaseOffset() + within;
        long inArray = (long) BYTE_ARRAY_OFFSET + offset + done;
        if (isWrite) {
          Platform.copyMemory(bytes, inArray, page.getBaseObject(), inPage, count);
        } else {
          Platform.copyMemory(page.getBaseObject(), inPage, bytes, inArray, count);
        }
        done += count;
      }
    }

    void free() {
      task.taskMetrics().incPeakExecutionMemory(getUsed());
      blocks.forEach(this::freePage);
      blocks.clear();
    }

    @Override
    public long spill(long wanted, MemoryConsumer trigger) throws IOException {
      synchronized (memory) {
        long held = getUsed();
        if (held > 0) {
          moveToFile();
        }
        return held;
      }
    }
  }
}
