/* The plain TCP service behind the proxy: answers the requests of protocol.h on loopback. */
#include <err.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "protocol.h"
#include "server.h"

struct stream {
    struct connection connection;
    size_t request_bytes;
    struct request request; /* its counts fall to zero as the bytes move */
};

static char payload[CHUNK_BYTES];

static bool serve(struct connection *connection) {
    struct stream *stream = (struct stream *)connection;
    struct request *request = &stream->request;
    for (;;) {
        while (stream->request_bytes < sizeof *request) {
            ssize_t moved = recv(connection->fd, (char *)request + stream->request_bytes,
                                 sizeof *request - stream->request_bytes, 0);
            if (moved <= 0)
                return wait_for(connection, EPOLLIN, moved);
            stream->request_bytes += moved;
        }
        if (request->magic != REQUEST_MAGIC)
            errx(1, "received bytes that are not a request: the proxy changed the stream");
        while (request->upload > 0) {
            /* MSG_TRUNC discards without copying, which leaves the shared core to the client. */
            ssize_t moved = recv(connection->fd, payload, next_chunk(request->upload), MSG_TRUNC);
            if (moved <= 0)
                return wait_for(connection, EPOLLIN, moved);
            request->upload -= moved;
        }
        while (request->download > 0) {
            ssize_t moved = send(connection->fd, payload, next_chunk(request->download), MSG_NOSIGNAL);
            if (moved <= 0)
                return wait_for(connection, EPOLLOUT, moved);
            request->download -= moved;
        }
        if (request->close_after_reply)
            return false;
        stream->request_bytes = 0;
    }
}

int main(int argc, char **argv) {
    if (argc != 2)
        errx(2, "usage: backend PORT");
    serve_on_loopback(argv[1], sizeof(struct stream), serve);
}
