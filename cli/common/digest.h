/* SHA-256 by OpenSSL's libcrypto, as text. */
#ifndef LS_CLI_DIGEST_H
#define LS_CLI_DIGEST_H

/* The calls of OpenSSL 1.1 link a few kilobytes and read no configuration. EVP's would link all of the library. */
#define OPENSSL_API_COMPAT 0x10100000L
#include <openssl/sha.h>
#include <stddef.h>

enum { SHA256_DIGITS = 2 * SHA256_DIGEST_LENGTH };

/* In lower-case hexadecimal, as sha256sum prints it. */
struct digest {
    char text[SHA256_DIGITS + 1];
};

struct digest digest_finish(SHA256_CTX *hash);
struct digest digest_of(const void *bytes, size_t size);

#endif
