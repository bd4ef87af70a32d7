#define _GNU_SOURCE
#include "http_exchange.h"

#include <stdlib.h>
#include <string.h>

static const char STATUS_OK[] = "HTTP/1.1 200 ";
static const char LENGTH_HEADER[] = "\r\nContent-Length:";

static _Thread_local char answer[4096], problem[sizeof answer + 64];

static const char *with_answer(const char *what) {
    snprintf(problem, sizeof problem, "%s:\n%s", what, answer);
    return problem;
}

const char *http_exchange(SSL *tls, const char *request, const char *body) {
    size_t moved, length = 0;
    if (!SSL_write_ex(tls, request, strlen(request), &moved))
        return "cannot send a request: the proxy closed the connection or stalled";
    const char *head_end = NULL;
    answer[0] = '\0';
    while (!head_end || strlen(head_end + 4) < strlen(body)) {
        if (!SSL_read_ex(tls, answer + length, sizeof answer - 1 - length, &moved))
            return with_answer("no whole answer came, only this");
        answer[length += moved] = '\0';
        head_end = strstr(answer, "\r\n\r\n");
        if (head_end && strncmp(answer, STATUS_OK, strlen(STATUS_OK)) != 0)
            return with_answer("an answer is not 200");
    }
    const char *declared = strcasestr(answer, LENGTH_HEADER);
    if (!declared || strtoul(declared + strlen(LENGTH_HEADER), NULL, 10) != strlen(body) ||
        strcmp(head_end + 4, body) != 0)
        return with_answer("an answer's body is not the backend's");
    return NULL;
}
