#include "cli/common/digest.h"

#include <stdio.h>

struct digest digest_finish(SHA256_CTX *hash) {
    unsigned char bytes[SHA256_DIGEST_LENGTH];
    struct digest digest;
    SHA256_Final(bytes, hash);
    for (size_t i = 0; i < sizeof bytes; i++) {
        snprintf(digest.text + 2 * i, 3, "%02x", bytes[i]);
    }
    return digest;
}

struct digest digest_of(const void *bytes, size_t size) {
    SHA256_CTX hash;
    SHA256_Init(&hash);
    SHA256_Update(&hash, bytes, size);
    return digest_finish(&hash);
}
