/* The event loop that the backends share. */
#ifndef SERVER_H
#define SERVER_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* The first member of a backend's own state for a connection, whose rest starts as zeros. */
struct connection {
    int fd;
    uint32_t awaited;
};

/* Moves bytes until the socket would block. Says whether the connection stays open. */
typedef bool serve_function(struct connection *connection);

/* Says whether the connection stays open after a read or write that moved nothing. */
bool wait_for(struct connection *connection, uint32_t event, ssize_t result);

_Noreturn void serve_on_loopback(const char *port_text, size_t state_bytes, serve_function *serve);

#endif
