package blockyard.spark;

import static blockyard.spark.Checks.expectEqual;

import java.nio.file.Path;
import java.security.KeyStore;
import java.util.List;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLSocket;
import javax.net.ssl.TrustManagerFactory;
import org.apache.spark.SparkEnv;

/** TLS for a cluster's connections, with a certificate that lasts for one run. */
final class Tls {
  private static final Path KEYS = Path.of(Fixtures.LOCAL_DIRS[0]).resolve("../../keys.p12");
  private static final String PASSWORD = "for-the-checks";

  private Tls() {}

  /** Makes the certificate. */
  static List<String> settings() throws Exception {
    String keys = KEYS.normalize().toString();
    expectEqual(0, new ProcessBuilder(System.getProperty("java.home") + "/bin/keytool",
        "-genkeypair", "-keyalg", "EC", "-dname", "CN=localhost", "-ext", "san=ip:127.0.0.1",
        "-keystore", keys, "-storepass", PASSWORD).inheritIO().start().waitFor());
    return List.of("spark.ssl.rpc.enabled=true", "spark.ssl.rpc.protocol=TLSv1.3",
        "spark.ssl.rpc.keyStore=" + keys, "spark.ssl.rpc.keyStorePassword=" + PASSWORD,
        "spark.ssl.rpc.keyPassword=" + PASSWORD,
        "spark.ssl.rpc.trustStore=" + keys, "spark.ssl.rpc.trustStorePassword=" + PASSWORD);
  }

  /** Shakes hands with the port that each executor serves its blocks on. */
  static void expectOn(Cluster cluster) throws Exception {
    var trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
    trust.init(KeyStore.getInstance(KEYS.normalize().toFile(), PASSWORD.toCharArray()));
    SSLContext context = SSLContext.getInstance("TLS");
    context.init(null, trust.getTrustManagers(), null);
    for (int port : cluster
        .onEachExecutor(() -> SparkEnv.get().blockManager().shuffleServerId().port()).values()) {
      try (var socket = (SSLSocket) context.getSocketFactory().createSocket("127.0.0.1", port)) {
        socket.startHandshake();
      }
    }
  }
}
