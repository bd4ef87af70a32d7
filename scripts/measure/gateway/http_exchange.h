/* One HTTP/1.1 request and its answer, for the load client. */
#ifndef HTTP_EXCHANGE_H
#define HTTP_EXCHANGE_H

#include <openssl/ssl.h>

/* Returns NULL if the answer is 200 with exactly `body`, and otherwise what is wrong. */
const char *http_exchange(SSL *tls, const char *request, const char *body);

#endif
