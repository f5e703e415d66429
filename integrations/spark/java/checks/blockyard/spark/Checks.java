package blockyard.spark;

import java.util.List;
import java.util.Objects;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/** Runs the checks. The arguments are {@code --short}, and the groups to run if not all. */
public final class Checks {
  /** A check, or a step of one. */
  interface Step {
    void run() throws Exception;
  }

  private static final List<String> GROUPS = List.of("settings", "store", "tasks", "cluster");

  private Checks() {}

  public static void main(String[] arguments) throws Exception {
    boolean full = !List.of(arguments).contains("--short");
    List<String> named = Stream.of(arguments).filter(it -> !it.equals("--short"))
        .collect(Collectors.toList());
    expect(GROUPS.containsAll(named), "the groups are " + GROUPS + ", not " + named);
    List<String> groups = named.isEmpty() ? GROUPS : named;
    if (groups.contains("settings")) {
      SettingsChecks.run();
    }
    if (groups.contains("store")) {
      StoreChecks.run(full);
    }
    if (groups.contains("tasks")) {
      TaskChecks.run();
    }
    if (groups.contains("cluster")) {
      ClusterChecks.run(full);
    }
    System.exit(0);
  }

  /** The first failure ends the run: what it leaves behind would fail the checks after it. */
  static void check(String name, Step body) {
    long start = System.nanoTime();
    try {
      body.run();
    } catch (Exception | AssertionError e) {
      System.out.println("FAILED: " + name);
      e.printStackTrace(System.out);
      System.exit(1);
    }
    System.out.printf("ok %5.1f s  %s%n", (System.nanoTime() - start) / 1e9, name);
  }

  static void expect(boolean holds, String claim) {
    if (!holds) {
      throw new AssertionError(claim);
    }
  }

  static void expectEqual(Object expected, Object actual) {
    expect(Objects.deepEquals(expected, actual), "expected " + expected + ", got " + actual);
  }

  /** The step must throw this kind of exception, with these words in its message. */
  static <T extends Exception> T expectFailure(Class<T> kind, String words, Step step) {
    try {
      step.run();
    } catch (Exception e) {
      if (kind.isInstance(e) && String.valueOf(e.getMessage()).contains(words)) {
        return kind.cast(e);
      }
      throw new AssertionError("expected " + kind.getName() + " with \"" + words + "\"", e);
    }
    throw new AssertionError("expected a failure with \"" + words + "\"");
  }
}
