package blockyard.spark;

import java.nio.ByteBuffer;
import java.util.Queue;
import java.util.concurrent.ArrayBlockingQueue;

/**
 * The direct buffers that written bytes cross JNI in. Unlike Netty's pooled ones, a buffer that is
 * never given back is not a leak, since the garbage collector frees it.
 */
final class Buffers {
  static final int SIZE = 256 << 10;

  private static final Queue<ByteBuffer> IDLE = new ArrayBlockingQueue<>(64);

  private Buffers() {}

  static ByteBuffer take() {
    ByteBuffer buffer = IDLE.poll();
    return buffer == null ? ByteBuffer.allocateDirect(SIZE) : buffer.clear();
  }

  static void giveBack(ByteBuffer buffer) {
    IDLE.offer(buffer);
  }
}
