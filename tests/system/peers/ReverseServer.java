import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import javax.net.ssl.SSLServerSocketFactory;

/** Answers one line on each TLS connection with its reverse. `javax.net.ssl.keyStore` has its key. */
public class ReverseServer {
    public static void main(String[] arguments) throws IOException {
        ServerSocket server =
                SSLServerSocketFactory.getDefault().createServerSocket(0, 8, InetAddress.getByName("127.0.0.1"));
        System.out.println("port " + server.getLocalPort() + " is open");
        while (true) {
            try (Socket client = server.accept()) {
                String line = new BufferedReader(new InputStreamReader(client.getInputStream())).readLine();
                client.getOutputStream().write((new StringBuilder("" + line).reverse() + "\n").getBytes());
            } catch (IOException error) {
                System.out.println(error);
            }
        }
    }
}
