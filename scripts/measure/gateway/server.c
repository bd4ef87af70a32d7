#define _GNU_SOURCE
#include "server.h"

#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { EVENTS_PER_WAIT = 64 };

static int poller;

static void watch(int operation, int fd, uint32_t events, struct connection *connection) {
    struct epoll_event event = {.events = events, .data.ptr = connection};
    if (epoll_ctl(poller, operation, fd, &event) != 0)
        err(1, "epoll_ctl");
}

bool wait_for(struct connection *connection, uint32_t event, ssize_t result) {
    if (result == 0 || errno != EAGAIN)
        return false;
    if (connection->awaited != event)
        watch(EPOLL_CTL_MOD, connection->fd, event, connection);
    connection->awaited = event;
    return true;
}

static void accept_connection(int listener, size_t state_bytes) {
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
    if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED))
        return;
    if (fd < 0)
        err(1, "accept");
    struct connection *connection = calloc(1, state_bytes);
    if (!connection)
        err(1, "calloc");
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

void serve_on_loopback(const char *port_text, size_t state_bytes, serve_function *serve) {
    char *rest;
    long port = strtol(port_text, &rest, 10);
    if (*rest || port < 1 || port > UINT16_MAX)
        errx(2, "the port is a number from 1 to 65535, not '%s'", port_text);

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
                accept_connection(listener, state_bytes);
            } else if (!serve(connection)) {
                close(connection->fd);
                free(connection);
            }
        }
    }
}
