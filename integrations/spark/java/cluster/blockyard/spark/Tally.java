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
  long mapTasks;
  long recordsWritten;
  long bytesSpilled;
  long bytesWritten;
  long localBytesRead;
  long remoteBytesRead;

  @Override
  public void onTaskEnd(SparkListenerTaskEnd task) {
    if (task.reason() != Success$.MODULE$) {
      failures.add(task);
      return;
    }
    TaskMetrics metrics = task.taskMetrics();
    mapTasks += task.taskType().equals("ShuffleMapTask") ? 1 : 0;
    recordsWritten += metrics.shuffleWriteMetrics().recordsWritten();
    bytesSpilled += metrics.diskBytesSpilled();
    bytesWritten += metrics.shuffleWriteMetrics().bytesWritten();
    localBytesRead += metrics.shuffleReadMetrics().localBytesRead();
    remoteBytesRead += metrics.shuffleReadMetrics().remoteBytesRead();
  }
}
