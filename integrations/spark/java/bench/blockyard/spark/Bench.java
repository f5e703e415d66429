package blockyard.spark;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.function.ToDoubleFunction;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/**
 * Runs each workload in turn on stock Spark and on the plugin, and prints a table. Both clusters
 * stay up, so that their JVMs are equally warm. The arguments are the command of a contestant.
 */
public final class Bench {
  private static final int ROUNDS = Integer.parseInt(System.getenv().getOrDefault("ROUNDS", "7"));
  private static final int WARM_UP_ROUNDS = 2;
  private static final String ONLY = System.getenv().getOrDefault("ONLY", "");

  private Bench() {}

  public static void main(String[] command) throws Exception {
    try (Side stock = new Side(command, "sort");
        Side plugin = new Side(command, "blockyard.spark.BlockyardShuffleManager")) {
      System.out.println("| Map outputs, writer | Maps x partitions | MB | Job, ms | Against stock"
          + " | Shuffle write, ms | Fetch wait, ms |\n|---|---|---|---|---|---|---|");
      for (Workload workload : Workload.values()) {
        if (workload.title.toLowerCase(Locale.ROOT).contains(ONLY.toLowerCase(Locale.ROOT))) {
          compare(workload, stock, plugin);
        }
      }
    }
  }

  private static void compare(Workload workload, Side stock, Side plugin) throws IOException {
    List<Run> theirs = new ArrayList<>();
    List<Run> ours = new ArrayList<>();
    for (int round = -WARM_UP_ROUNDS; round < ROUNDS; round++) {
      boolean stockFirst = round % 2 == 0;
      Run first = (stockFirst ? stock : plugin).run(workload);
      Run second = (stockFirst ? plugin : stock).run(workload);
      if (first.result != second.result) {
        throw new IllegalStateException(workload + " gave " + first.result + ", " + second.result);
      }
      if (round >= 0) {
        theirs.add(stockFirst ? first : second);
        ours.add(stockFirst ? second : first);
      }
    }
    double[] ratios = IntStream.range(0, ROUNDS)
        .mapToDouble(round -> (double) ours.get(round).job / theirs.get(round).job)
        .sorted().toArray();
    System.out.printf(Locale.ROOT, "| %s | %d x %d | %.0f | %s | %.2f (%.2f to %.2f) | %s | %s |%n",
        workload.title, workload.maps, workload.partitions, ours.get(0).bytes / 1e6,
        medians(ours, theirs, run -> run.job), median(ratios), ratios[0], ratios[ROUNDS - 1],
        medians(ours, theirs, run -> run.write), medians(ours, theirs, run -> run.fetchWait));
  }

  private static String medians(List<Run> ours, List<Run> theirs, ToDoubleFunction<Run> figure) {
    return Stream.of(ours, theirs)
        .map(runs -> median(runs.stream().mapToDouble(figure).sorted().toArray()))
        .map(median -> String.format(Locale.ROOT, "%,.0f", median))
        .collect(Collectors.joining(" / "));
  }

  private static double median(double[] sorted) {
    return (sorted[(sorted.length - 1) / 2] + sorted[sorted.length / 2]) / 2;
  }

  /** A contestant's line. Times are in milliseconds. */
  private static final class Run {
    final long result;
    final long bytes;
    final long job;
    final long write;
    final long fetchWait;

    Run(String line) {
      long[] figures = Stream.of(line.split(" ")).mapToLong(Long::parseLong).toArray();
      result = figures[0];
      bytes = figures[1];
      job = figures[2];
      write = figures[3];
      fetchWait = figures[4];
    }
  }

  /** A contestant's process. */
  private static final class Side implements AutoCloseable {
    private final Process process;
    private final PrintStream requests;
    private final BufferedReader replies;

    Side(String[] command, String manager) throws IOException {
      List<String> words = new ArrayList<>(List.of(command));
      words.add("spark.shuffle.manager=" + manager);
      process = new ProcessBuilder(words).redirectError(ProcessBuilder.Redirect.INHERIT).start();
      requests = new PrintStream(process.getOutputStream(), true, StandardCharsets.UTF_8);
      replies = new BufferedReader(
          new InputStreamReader(process.getInputStream(), StandardCharsets.UTF_8));
      // Clusters that start in the same second get the same id, and collide in Spark's work folder.
      replies.readLine();
    }

    Run run(Workload workload) throws IOException {
      requests.println(workload.name());
      String reply = replies.readLine();
      if (reply == null) {
        throw new IOException("a contestant failed at " + workload);
      }
      return new Run(reply);
    }

    @Override
    public void close() {
      requests.close();
      process.onExit().join();
    }
  }
}
