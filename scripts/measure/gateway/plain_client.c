/* The program in front of a pair of proxies: cleartext connections, each with one small exchange. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "protocol.h"

static const char USAGE[] =
    "usage: plain_client PORT CONNECTIONS CONCURRENCY [RATE | hold]\n"
    "Prints the seconds that it took, and then each connection's seconds to the first byte. With RATE,\n"
    "so many start each second, and a late one's time runs from when it was due. With hold, it prints\n"
    "\"idle\" once all are open, and waits for a line on standard input.";

enum { SMALL_BYTES = 128, STALL_SECONDS = 30, MAX_CONCURRENCY = 1024 };

static size_t port, connections;
static double rate, began, *waits;
static bool hold;
static atomic_size_t next;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void visit(size_t index) {
    double due = rate > 0 ? began + index / rate : now();
    struct timespec until = {.tv_sec = due, .tv_nsec = (due - (time_t)due) * 1e9};
    if (rate > 0)
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);

    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct timeval stall = {.tv_sec = STALL_SECONDS};
    struct {
        struct request request;
        char upload[SMALL_BYTES];
    } message = {.request = {REQUEST_MAGIC, !hold, SMALL_BYTES, SMALL_BYTES}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &stall, sizeof stall) != 0 ||
        connect(fd, (struct sockaddr *)&address, sizeof address) != 0 ||
        send(fd, &message, sizeof message, MSG_NOSIGNAL) != sizeof message)
        err(1, "cannot send a request");
    if (recv(fd, message.upload, SMALL_BYTES, MSG_WAITALL) != SMALL_BYTES)
        errx(1, "the answer ended short");
    waits[index] = now() - due;
    if (hold)
        return;
    if (recv(fd, message.upload, 1, 0) != 0)
        errx(1, "the connection did not end cleanly");
    close(fd);
}

static void *work(void *) {
    for (size_t index; (index = next++) < connections;)
        visit(index);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc < 4 || argc > 5)
        errx(2, "%s", USAGE);
    port = atol(argv[1]), connections = atol(argv[2]);
    size_t concurrency = atol(argv[3]);
    hold = argc == 5 && strcmp(argv[4], "hold") == 0;
    rate = argc == 5 ? atof(argv[4]) : 0;
    if (concurrency > MAX_CONCURRENCY || !(waits = calloc(connections, sizeof *waits)))
        errx(2, "too many connections");

    pthread_t threads[MAX_CONCURRENCY];
    /* Leaves time for the threads to start before the first connection is due. */
    began = now() + (rate > 0 ? 0.02 : 0);
    for (size_t i = 0; i < concurrency; i++)
        if ((errno = pthread_create(&threads[i], NULL, work, NULL)) != 0)
            err(1, "cannot start a thread");
    for (size_t i = 0; i < concurrency; i++)
        pthread_join(threads[i], NULL);

    if (hold) {
        puts("idle");
        fflush(stdout);
        return getchar() == EOF;
    }
    printf("%.6f\n", now() - began);
    for (size_t i = 0; i < connections; i++)
        printf("%.6f\n", waits[i]);
}
