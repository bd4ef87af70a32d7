/* What the load client asks of the backend. Both run on one host, so byte order is native. */
#ifndef PROTOCOL_H
#define PROTOCOL_H

#include <stdint.h>

/* A proxy that adds or drops upload bytes shifts the next request, which this exposes. */
#define REQUEST_MAGIC 0x71736864u

/* Followed by `upload` bytes. Once it has them all, the backend sends `download` bytes. */
struct request {
    uint32_t magic;
    uint32_t close_after_reply;
    uint64_t upload;
    uint64_t download;
};

enum { CHUNK_BYTES = 256 * 1024 };

static inline size_t next_chunk(uint64_t remaining) {
    return remaining < CHUNK_BYTES ? remaining : CHUNK_BYTES;
}

#endif
