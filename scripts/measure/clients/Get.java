// Prints the page at URL, trusting the roots in FILE: java Get.java URL FILE
import java.io.FileInputStream;
import java.net.URI;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import javax.net.ssl.*;

class Get {
    public static void main(String[] args) throws Exception {
        var roots = KeyStore.getInstance("JKS");
        roots.load(null);
        var file = new FileInputStream(args[1]);
        for (var root : CertificateFactory.getInstance("X.509").generateCertificates(file))
            roots.setCertificateEntry("root" + roots.size(), root);
        var trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(roots);
        var context = SSLContext.getInstance("TLS");
        context.init(null, trust.getTrustManagers(), null);
        SSLContext.setDefault(context);
        URI.create(args[0]).toURL().openStream().transferTo(System.out);
    }
}
