// A write, a `contains` and a search over Lockstep's HTTP API, with nothing but the JDK (17 or later).
//
//     java examples/java/Notes.java [http://127.0.0.1:7400]

import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.UUID;

public class Notes {
    private static final HttpClient HTTP = HttpClient.newHttpClient();

    public static void main(String[] arguments) throws IOException, InterruptedException {
        String table = (arguments.length > 0 ? arguments[0] : "http://127.0.0.1:7400") + "/v1/tables/java_notes";
        send("PUT", table, """
            {"columns": [{"name": "id", "type": "int64"}, {"name": "body", "type": "string"}],
             "key": ["id"],
             "indexes": [{"name": "body", "kind": "text", "column": "body"}]}""");

        // With a request_id, sending the same write again after a failure applies it only once.
        System.out.println(send("POST", table + "/write", """
            {"request_id": "%s",
             "ops": [{"upsert": {"id": 1, "body": "raft log"}}, {"upsert": {"id": 2, "body": "delete bitmap"}}]}"""
            .formatted(UUID.randomUUID())));

        System.out.println(send("POST", table + "/contains", """
            {"keys": [{"id": 2}, {"id": 3}]}"""));

        System.out.println(send("POST", table + "/query", """
            {"text": {"query": "bitmap"}}"""));
    }

    private static String send(String method, String url, String json) throws IOException, InterruptedException {
        HttpRequest request = HttpRequest.newBuilder(URI.create(url))
            .header("Content-Type", "application/json")
            .method(method, HttpRequest.BodyPublishers.ofString(json))
            .build();
        HttpResponse<String> reply = HTTP.send(request, HttpResponse.BodyHandlers.ofString());
        if (reply.statusCode() >= 400) {
            throw new IOException(method + " " + url + ": " + reply.body());
        }
        return reply.body().strip();
    }
}
