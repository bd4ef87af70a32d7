/* The HTTP/1.1 service behind the proxy: gives every GET the same answer, on loopback. */
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "server.h"

struct head {
    struct connection connection;
    size_t length;
    char text[8192];
};

static char *answer;
static int answer_bytes;

static bool serve(struct connection *connection) {
    struct head *head = (struct head *)connection;
    ssize_t moved = recv(connection->fd, head->text + head->length, sizeof head->text - head->length, 0);
    if (moved <= 0)
        return wait_for(connection, EPOLLIN, moved);
    head->length += moved;
    const char *end = memmem(head->text, head->length, "\r\n\r\n", 4);
    if (!end && head->length == sizeof head->text)
        errx(1, "a request's head is over %zu bytes", sizeof head->text);
    if (!end)
        return true;
    if (memcmp(head->text, "GET ", 4) != 0 || end + 4 != head->text + head->length)
        errx(1, "received something other than one GET without a body");
    head->length = 0;
    /* One small answer at a time always fits the socket's buffer. */
    return send(connection->fd, answer, answer_bytes, MSG_NOSIGNAL) == answer_bytes;
}

int main(int argc, char **argv) {
    if (argc != 3)
        errx(2, "usage: http_backend JSON PORT");
    answer_bytes = asprintf(&answer,
                            "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
                            "Cache-Control: no-store\r\nContent-Length: %zu\r\n\r\n%s",
                            strlen(argv[1]), argv[1]);
    if (answer_bytes < 0)
        err(1, "asprintf");
    serve_on_loopback(argv[2], sizeof(struct head), serve);
}
