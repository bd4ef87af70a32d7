/* The plain TCP service behind the proxy: answers the requests of protocol.h on loopback. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "protocol.h"

enum { EVENTS_PER_WAIT = 64 };

struct connection {
    int fd;
    uint32_t awaited;
    size_t request_bytes;
    struct request request; /* its counts fall to zero as the bytes move */
};

static int poller;
static char payload[CHUNK_BYTES];

static void watch(int operation, int fd, uint32_t events, struct connection *connection) {
    struct epoll_event event = {.events = events, .data.ptr = connection};
    if (epoll_ctl(poller, operation, fd, &event) != 0)
        err(1, "epoll_ctl");
}

/* Says whether the connection stays open after a read or write that moved nothing. */
static bool wait_for(struct connection *connection, uint32_t event, ssize_t result) {
    if (result == 0 || errno != EAGAIN)
        return false;
    if (connection->awaited != event)
        watch(EPOLL_CTL_MOD, connection->fd, event, connection);
    connection->awaited = event;
    return true;
}

/* Moves bytes until the socket would block. Says whether the connection stays open. */
static bool serve(struct connection *connection) {
    struct request *request = &connection->request;
    for (;;) {
        while (connection->request_bytes < sizeof *request) {
            ssize_t moved = recv(connection->fd, (char *)request + connection->request_bytes,
                                 sizeof *request - connection->request_bytes, 0);
            if (moved <= 0)
                return wait_for(connection, EPOLLIN, moved);
            connection->request_bytes += moved;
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
        connection->request_bytes = 0;
    }
}

static void accept_connection(int listener) {
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
    if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED))
        return;
    if (fd < 0)
        err(1, "accept");
    struct connection *connection = malloc(sizeof *connection);
    if (!connection)
        err(1, "malloc");
    *connection = (struct connection){.fd = fd, .awaited = EPOLLIN};
    watch(EPOLL_CTL_ADD, fd, EPOLLIN, connection);
}

static int listen_on_loopback(uint16_t port) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int on = 1;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    /* Accepted sockets inherit TCP_NODELAY. */
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0 ||
        bind(fd, (struct sockaddr *)&address, sizeof address) != 0 || listen(fd, SOMAXCONN) != 0)
        err(1, "cannot listen on 127.0.0.1:%u", port);
    return fd;
}

int main(int argc, char **argv) {
    char *rest = "";
    long port = argc == 2 ? strtol(argv[1], &rest, 10) : 0;
    if (*rest || port < 1 || port > UINT16_MAX)
        errx(2, "usage: backend PORT");

    int listener = listen_on_loopback(port);
    if ((poller = epoll_create1(0)) < 0)
        err(1, "epoll_create1");
    watch(EPOLL_CTL_ADD, listener, EPOLLIN, NULL);

    for (;;) {
        struct epoll_event events[EVENTS_PER_WAIT];
        int ready = epoll_wait(poller, events, EVENTS_PER_WAIT, -1);
        if (ready < 0 && errno != EINTR)
            err(1, "epoll_wait");
        for (int i = 0; i < ready; i++) {
            struct connection *connection = events[i].data.ptr;
            if (!connection) {
                accept_connection(listener);
            } else if (!serve(connection)) {
                close(connection->fd);
                free(connection);
            }
        }
    }
}
