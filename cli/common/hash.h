/* A fast hash that is not cryptographic. A change to any one 8-byte word always changes the result. */
#ifndef LS_CLI_HASH_H
#define LS_CLI_HASH_H

#include <stddef.h>
#include <stdint.h>

uint64_t hash_word(uint64_t hash, uint64_t word);
uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size);

#endif
