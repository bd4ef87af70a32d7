/* The HTTP/1.1 service behind the proxy: gives every GET and POST the same answer, on loopback. */
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "server.h"

static const char LENGTH_HEADER[] = "\r\nContent-Length:";

struct request {
    struct connection connection;
    size_t length;
    char text[8192];
};

static char *answer;
static int answer_bytes;

static bool serve(struct connection *connection) {
    struct request *request = (struct request *)connection;
    size_t room = sizeof request->text - 1 - request->length;
    if (room == 0)
        errx(1, "a request is over %zu bytes", request->length);
    ssize_t moved = recv(connection->fd, request->text + request->length, room, 0);
    if (moved <= 0)
        return wait_for(connection, EPOLLIN, moved);
    request->text[request->length += moved] = '\0';
    const char *head_end = strstr(request->text, "\r\n\r\n");
    if (!head_end)
        return true;
    const char *declared = strcasestr(request->text, LENGTH_HEADER);
    size_t body_bytes = declared ? strtoul(declared + strlen(LENGTH_HEADER), NULL, 10) : 0;
    if (strlen(head_end + 4) < body_bytes)
        return true;
    const char *method = body_bytes ? "POST " : "GET ";
    if (strncmp(request->text, method, strlen(method)) != 0 || strlen(head_end + 4) > body_bytes)
        errx(1, "received something other than one GET, or one POST with a body");
    request->length = 0;
    /* One small answer at a time always fits the socket's buffer. */
    return send(connection->fd, answer, answer_bytes, MSG_NOSIGNAL) == answer_bytes &&
           !strcasestr(request->text, "\r\nConnection: close\r\n");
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
    serve_on_loopback(argv[2], sizeof(struct request), serve);
}
