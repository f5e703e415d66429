package blockyard.spark;

import com.codahale.metrics.Gauge;
import com.codahale.metrics.MetricRegistry;
import java.io.IOException;
import org.apache.spark.metrics.source.Source;

/** The store's figures, as gauges for whichever sinks Spark's metrics system has. */
final class Metrics implements Source {
  private final MetricRegistry registry = new MetricRegistry();

  Metrics(Store store) throws IOException {
    for (String name : store.stats().keySet()) {
      registry.register(name, (Gauge<Long>) () -> figure(store, name));
    }
  }

  private static long figure(Store store, String name) {
    try {
      return store.stats().get(name);
    } catch (IOException stopped) {
      // Spark reports once more after it has stopped the store.
      return 0;
    }
  }

  @Override
  public String sourceName() {
    return "blockyard";
  }

  @Override
  public MetricRegistry metricRegistry() {
    return registry;
  }
}
