package blockyard.spark;

import java.util.ArrayList;
import java.util.List;
import org.apache.spark.Success$;
import org.apache.spark.executor.TaskMetrics;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerTaskEnd;

/** Spark's own account of some jobs. The sums are over the tasks that succeeded. */
final class Tally extends SparkListener {
  final List<SparkListenerTaskEnd> failures = new ArrayList<>();
  long nanos;
  long mapTasks;
  long bytesWritten;
  long writeNanos;
  long localBytesRead;
  long remoteBytesRead;
  long fetchWaitMillis;

  @Override
  public void onTaskEnd(SparkListenerTaskEnd task) {
    if (task.reason() != Success$.MODULE$) {
      failures.add(task);
      return;
    }
    TaskMetrics metrics = task.taskMetrics();
    mapTasks += task.taskType().equals("ShuffleMapTask") ? 1 : 0;
    bytesWritten += metrics.shuffleWriteMetrics().bytesWritten();
    writeNanos += metrics.shuffleWriteMetrics().writeTime();
    localBytesRead += metrics.shuffleReadMetrics().localBytesRead();
    remoteBytesRead += metrics.shuffleReadMetrics().remoteBytesRead();
    fetchWaitMillis += metrics.shuffleReadMetrics().fetchWaitTime();
  }
}
