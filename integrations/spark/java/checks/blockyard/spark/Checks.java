package blockyard.spark;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/** Runs the checks. The arguments are {@code --short}, and the groups to run if not all. */
public final class Checks {
  /** A check, or a step of one. */
  interface Step {
    void run() throws Exception;
  }

  private Checks() {}

  public static void main(String[] arguments) throws Exception {
    boolean full = !List.of(arguments).contains("--short");
    ClusterChecks cluster = new ClusterChecks(full);
    Map<String, Step> groups = new LinkedHashMap<>();
    groups.put("settings", SettingsChecks::run);
    groups.put("store", () -> StoreChecks.run(full));
    groups.put("tasks", TaskChecks::run);
    groups.put("writer", WriterChecks::run);
    groups.put("cluster", cluster::plain);
    groups.put("encrypted", cluster::encrypted);
    Set<String> usual = Set.copyOf(groups.keySet());
    for (Scenario.Shape shape : Scenario.Shape.values()) {
      groups.put(shape.name().toLowerCase(Locale.ROOT), () -> cluster.everyScenario(shape));
    }
    groups.put("uncompressed", cluster::uncompressed);
    groups.put("allocation", AllocationChecks::run);

    List<String> named = Stream.of(arguments).filter(it -> !it.equals("--short"))
        .collect(Collectors.toList());
    expect(groups.keySet().containsAll(named), "the groups are " + groups.keySet());
    for (Map.Entry<String, Step> group : groups.entrySet()) {
      String name = group.getKey();
      if (named.isEmpty() ? full || usual.contains(name) : named.contains(name)) {
        group.getValue().run();
      }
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
