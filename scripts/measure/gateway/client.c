/* The load client, on OpenSSL 3.5 or later. Any connection that is not as intended ends the run. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#include "http_exchange.h"
#include "protocol.h"

static const char USAGE[] =
    "usage: client --port PORT --ca FILE --group NAME --signature NAME --suite NAME\n"
    "              [--connections N] [--concurrency N] [--upload BYTES] [--download BYTES] [--hold]\n"
    "              [--request TEXT... --body TEXT [--repeat N]] [--ca-key FILE]\n"
    "Each connection to 127.0.0.1:PORT uploads, downloads and closes. With --hold, all are opened\n"
    "with a small exchange, then all transfer, then all close; between those steps the client\n"
    "prints \"idle\" and waits for a line on standard input.\n"
    "With --request, the steps are those of --hold in HTTP/1.1: each connection warms up, then sends\n"
    "--repeat requests, taking those given in turn. Every answer must be 200 with --body.\n"
    "With --ca-key, each connection shows a client certificate of its own, under --ca.";

static const char SERVER_NAME[] = "localhost";

enum { SMALL_BYTES = 128, STALL_SECONDS = 30, MAX_CONCURRENCY = 1024, MAX_CONNECTIONS = 10000000 };
enum { MAX_REQUEST_TEXTS = 8, WARM_UP_REQUESTS = 50 };

struct connection {
    SSL *tls;
    unsigned hellos_sent;
    unsigned tickets_received;
};

static struct {
    uint64_t port, connections, concurrency, upload, download;
    const char *ca, *group, *signature, *suite, *ca_key;
    bool hold;
    const char *requests[MAX_REQUEST_TEXTS], *body;
    uint64_t request_count, repeat;
} options = {
    .connections = 1, .concurrency = 1, .upload = SMALL_BYTES, .download = SMALL_BYTES, .repeat = 1};

static SSL_CTX *context;
static X509 *ca;
static EVP_PKEY *ca_key;
static struct connection *connections;
static _Thread_local char payload[CHUNK_BYTES];

__attribute__((format(printf, 1, 2))) static _Noreturn void fail(const char *format, ...) {
    flockfile(stderr); /* never released, so that only the first failure is printed */
    va_list arguments;
    va_start(arguments, format);
    vwarnx(format, arguments);
    va_end(arguments);
    ERR_print_errors_fp(stderr);
    _exit(1); /* exit() would free OpenSSL's state under the other threads */
}

static const char *failure_cause(const SSL *tls) {
    long verification = SSL_get_verify_result(tls);
    if (verification != X509_V_OK)
        return X509_verify_cert_error_string(verification);
    switch (SSL_get_error(tls, 0)) {
    case SSL_ERROR_ZERO_RETURN:
        return "the proxy sent close_notify";
    case SSL_ERROR_WANT_READ:
    case SSL_ERROR_WANT_WRITE:
        return "the proxy stalled";
    case SSL_ERROR_SYSCALL:
        return strerror(errno);
    default:
        return "TLS error";
    }
}

static void count_message(int sent, int, int content_type, const void *message, size_t length, SSL *,
                          void *argument) {
    struct connection *connection = argument;
    if (content_type != SSL3_RT_HANDSHAKE || length == 0)
        return;
    uint8_t type = *(const uint8_t *)message;
    connection->hellos_sent += sent && type == SSL3_MT_CLIENT_HELLO;
    connection->tickets_received += !sent && type == SSL3_MT_NEWSESSION_TICKET;
}

static void expect(const char *what, const char *intended, const char *negotiated) {
    if (!negotiated || strcasecmp(intended, negotiated) != 0)
        fail("the %s is %s, not %s", what, negotiated ? negotiated : "missing", intended);
}

static void check_handshake(const struct connection *connection) {
    const char *signature = NULL;
    SSL_get0_peer_signature_name(connection->tls, &signature);
    expect("group", options.group, SSL_get0_group_name(connection->tls));
    expect("signature", options.signature, signature);
    expect("cipher suite", options.suite, SSL_get_cipher_name(connection->tls));
    if (SSL_session_reused(connection->tls))
        fail("the handshake was resumed");
    if (connection->hellos_sent != 1)
        fail("the proxy sent a HelloRetryRequest");
}

static int dial(void) {
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons(options.port),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct timeval stall = {.tv_sec = STALL_SECONDS};
    int on = 1;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0 ||
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &stall, sizeof stall) != 0 ||
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &stall, sizeof stall) != 0 ||
        connect(fd, (struct sockaddr *)&address, sizeof address) != 0)
        fail("cannot connect to 127.0.0.1:%" PRIu64 ": %m", options.port);
    return fd;
}

/* Moves many records per system call, so that the proxy sets the pace and not this client. */
static void use_large_buffers(SSL *tls) {
    SSL_set_read_ahead(tls, 1);
    SSL_set_default_read_buffer_len(tls, CHUNK_BYTES);
    BIO *socket = SSL_get_wbio(tls);
    BIO *buffer = BIO_new(BIO_f_buffer());
    if (!buffer || !BIO_set_write_buffer_size(buffer, CHUNK_BYTES) || !BIO_up_ref(socket))
        fail("cannot make a write buffer");
    SSL_set0_wbio(tls, BIO_push(buffer, socket));
}

/* The CA's key serves as the leaf's too. Only the serial differs, and so the signature. */
static void use_new_certificate(SSL *tls) {
    uint64_t serial[2];
    X509 *leaf = X509_new();
    BIGNUM *number = RAND_bytes((void *)serial, sizeof serial) ? BN_bin2bn((void *)serial, sizeof serial, NULL) : NULL;
    if (!leaf || !number || !BN_to_ASN1_INTEGER(number, X509_get_serialNumber(leaf)) ||
        !X509_set_version(leaf, X509_VERSION_3) || !X509_set_issuer_name(leaf, X509_get_subject_name(ca)) ||
        !X509_NAME_add_entry_by_txt(X509_get_subject_name(leaf), "CN", MBSTRING_ASC, (void *)"client", -1, -1, 0) ||
        !X509_gmtime_adj(X509_getm_notBefore(leaf), -60) || !X509_gmtime_adj(X509_getm_notAfter(leaf), 3600) ||
        !X509_set_pubkey(leaf, ca_key) || !X509_sign(leaf, ca_key, NULL) ||
        !SSL_use_certificate(tls, leaf) || !SSL_use_PrivateKey(tls, ca_key))
        fail("cannot make a client certificate");
    BN_free(number);
    X509_free(leaf);
}

static void open_connection(struct connection *connection) {
    SSL *tls = connection->tls = SSL_new(context);
    if (!tls || !SSL_set_fd(tls, dial()) || !SSL_set_tlsext_host_name(tls, SERVER_NAME) ||
        !SSL_set1_host(tls, SERVER_NAME))
        fail("cannot set up a connection");
    SSL_set_msg_callback_arg(tls, connection);
    if (ca_key)
        use_new_certificate(tls);
    if (!options.hold && options.upload + options.download > CHUNK_BYTES)
        use_large_buffers(tls);
    if (SSL_connect(tls) != 1)
        fail("the handshake failed: %s", failure_cause(tls));
    check_handshake(connection);
}

static void exchange(SSL *tls, uint64_t upload, uint64_t download, bool close_after_reply) {
    struct request request = {REQUEST_MAGIC, close_after_reply, upload, download};
    memcpy(payload, &request, sizeof request);
    size_t moved;
    for (uint64_t left = sizeof request + upload; left > 0; left -= moved)
        if (!SSL_write_ex(tls, payload, next_chunk(left), &moved))
            fail("the upload ended %" PRIu64 " bytes short: %s", left, failure_cause(tls));
    if (BIO_flush(SSL_get_wbio(tls)) != 1)
        fail("cannot finish the upload: %m");
    for (uint64_t left = download; left > 0; left -= moved)
        if (!SSL_read_ex(tls, payload, next_chunk(left), &moved))
            fail("the download ended %" PRIu64 " bytes short: %s", left, failure_cause(tls));
}

/*
 * The backend closes first, and this client last. Every proxy then has to send close_notify, and
 * TIME_WAIT falls on the listening ports, where it uses up no ephemeral ones.
 */
static void close_connection(struct connection *connection) {
    SSL *tls = connection->tls;
    size_t extra;
    if (SSL_read_ex(tls, payload, CHUNK_BYTES, &extra))
        fail("received %zu bytes more than the backend was asked for", extra);
    if (SSL_get_error(tls, 0) != SSL_ERROR_ZERO_RETURN)
        fail("no close_notify came: %s", failure_cause(tls));
    if (connection->tickets_received > 0)
        fail("the proxy sent a session ticket: turn its resumption off");

    /* A proxy need not wait for our close_notify, so a reset from here on is no failure. */
    SSL_shutdown(tls);
    ERR_clear_error();
    int fd = SSL_get_fd(tls);
    if (recv(fd, payload, 1, 0) < 0 && errno == EAGAIN)
        fail("the proxy kept the socket open after both sides sent close_notify");
    SSL_free(tls);
    close(fd);
}

static void open_transfer_and_close(struct connection *connection) {
    open_connection(connection);
    exchange(connection->tls, options.upload, options.download, true);
    close_connection(connection);
}

static void open_and_hold(struct connection *connection) {
    open_connection(connection);
    exchange(connection->tls, SMALL_BYTES, SMALL_BYTES, false);
}

static void transfer_and_hold(struct connection *connection) {
    exchange(connection->tls, options.upload, options.download, false);
}

/* The exchange proves that the proxy kept the connection while it was idle. */
static void close_held(struct connection *connection) {
    exchange(connection->tls, SMALL_BYTES, SMALL_BYTES, true);
    close_connection(connection);
}

static void send_requests(struct connection *connection, uint64_t count) {
    for (uint64_t i = 0; i < count; i++) {
        const char *request = options.requests[i % options.request_count];
        const char *problem = http_exchange(connection->tls, request, options.body);
        if (problem)
            fail("%s", problem);
    }
}

static void open_and_warm_up(struct connection *connection) {
    open_connection(connection);
    send_requests(connection, WARM_UP_REQUESTS);
}

static void request_and_hold(struct connection *connection) {
    send_requests(connection, options.repeat);
}

struct sweep {
    void (*step)(struct connection *);
    atomic_size_t next;
};

static void *work(void *argument) {
    struct sweep *sweep = argument;
    for (size_t index; (index = sweep->next++) < options.connections;)
        sweep->step(&connections[index]);
    return NULL;
}

static void for_each_connection(void (*step)(struct connection *)) {
    struct sweep sweep = {.step = step};
    pthread_t threads[MAX_CONCURRENCY];
    for (size_t i = 0; i < options.concurrency; i++)
        if ((errno = pthread_create(&threads[i], NULL, work, &sweep)) != 0)
            fail("cannot start a thread: %m");
    for (size_t i = 0; i < options.concurrency; i++)
        pthread_join(threads[i], NULL);
}

static void idle_until_told(void) {
    puts("idle");
    fflush(stdout);
    char line[64];
    if (!fgets(line, sizeof line, stdin))
        fail("standard input ended while connections were held");
}

/* Offers one group, signature and suite, which leaves the proxy no choice. */
static void make_context(void) {
    context = SSL_CTX_new(TLS_client_method());
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION))
        fail("cannot set up TLS 1.3");
    if (!SSL_CTX_load_verify_file(context, options.ca))
        fail("--ca: cannot read a PEM certificate from %s", options.ca);
    if (!SSL_CTX_set1_groups_list(context, options.group))
        fail("--group: %s is not in `openssl list -tls-groups`", options.group);
    if (!SSL_CTX_set1_sigalgs_list(context, options.signature))
        fail("--signature: %s is not in `openssl list -tls-signature-algorithms`", options.signature);
    if (!SSL_CTX_set_ciphersuites(context, options.suite))
        fail("--suite: %s is not in `openssl ciphers -s -tls1_3`", options.suite);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_options(context, SSL_OP_NO_RX_CERTIFICATE_COMPRESSION);
    SSL_CTX_set_msg_callback(context, count_message);
    SSL_CTX_set_mode(context, SSL_MODE_NO_AUTO_CHAIN);
    if (options.ca_key && (!(ca = PEM_read_bio_X509(BIO_new_file(options.ca, "r"), NULL, NULL, NULL)) ||
                           !(ca_key = PEM_read_bio_PrivateKey(BIO_new_file(options.ca_key, "r"), NULL, NULL, NULL))))
        fail("--ca-key: cannot read a PEM key from %s", options.ca_key);
}

static uint64_t number(const char *name, uint64_t least, uint64_t most) {
    char *rest;
    uint64_t value = strtoull(optarg, &rest, 10);
    if (rest == optarg || *rest || value < least || value > most)
        errx(2, "--%s takes a number from %" PRIu64 " to %" PRIu64 ", not '%s'", name, least, most, optarg);
    return value;
}

static void parse_options(int argc, char **argv) {
    static const struct option known[] = {
        {"port", required_argument, NULL, 'p'},
        {"ca", required_argument, NULL, 'a'},
        {"ca-key", required_argument, NULL, 'k'},
        {"group", required_argument, NULL, 'g'},
        {"signature", required_argument, NULL, 'i'},
        {"suite", required_argument, NULL, 's'},
        {"connections", required_argument, NULL, 'n'},
        {"concurrency", required_argument, NULL, 'c'},
        {"upload", required_argument, NULL, 'u'},
        {"download", required_argument, NULL, 'd'},
        {"hold", no_argument, NULL, 'h'},
        {"request", required_argument, NULL, 'q'},
        {"body", required_argument, NULL, 'b'},
        {"repeat", required_argument, NULL, 'r'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        switch (option) {
        case 'p': options.port = number("port", 1, UINT16_MAX); break;
        case 'a': options.ca = optarg; break;
        case 'k': options.ca_key = optarg; break;
        case 'g': options.group = optarg; break;
        case 'i': options.signature = optarg; break;
        case 's': options.suite = optarg; break;
        case 'n': options.connections = number("connections", 1, MAX_CONNECTIONS); break;
        case 'c': options.concurrency = number("concurrency", 1, MAX_CONCURRENCY); break;
        case 'u': options.upload = number("upload", 0, INT64_MAX); break;
        case 'd': options.download = number("download", 1, INT64_MAX); break;
        case 'h': options.hold = true; break;
        case 'q':
            if (options.request_count == MAX_REQUEST_TEXTS)
                errx(2, "give --request at most %d times", MAX_REQUEST_TEXTS);
            options.requests[options.request_count++] = optarg;
            break;
        case 'b': options.body = optarg; break;
        case 'r': options.repeat = number("repeat", 1, INT64_MAX); break;
        default: errx(2, "%s", USAGE);
        }
    }
    if (optind < argc || !options.port || !options.ca || !options.group || !options.signature ||
        !options.suite || !options.request_count != !options.body)
        errx(2, "%s", USAGE);
}

int main(int argc, char **argv) {
    parse_options(argc, argv);
    signal(SIGPIPE, SIG_IGN);
    make_context();
    if (!(connections = calloc(options.connections, sizeof *connections)))
        fail("out of memory");

    if (options.request_count > 0) {
        for_each_connection(open_and_warm_up);
        idle_until_told();
        for_each_connection(request_and_hold);
        idle_until_told();
        return 0;
    }
    if (!options.hold) {
        for_each_connection(open_transfer_and_close);
        return 0;
    }
    for_each_connection(open_and_hold);
    idle_until_told();
    for_each_connection(transfer_and_hold);
    idle_until_told();
    for_each_connection(close_held);
    return 0;
}
