import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.sql.Statement;

/** Runs one statement with a timeout of a second. Its arguments are a JDBC URL and the SQL. */
public class QueryTimeout {
    public static void main(String[] arguments) throws SQLException {
        try (Connection connection = DriverManager.getConnection(arguments[0]);
                Statement statement = connection.createStatement()) {
            statement.setQueryTimeout(1);
            statement.execute(arguments[1]);
        }
    }
}
