/* The sizes and hashes of a model's files. */
#ifndef LS_CLI_FINGERPRINT_H
#define LS_CLI_FINGERPRINT_H

#include "cli/common/digest.h"

#include <stdint.h>

enum { MAX_MODEL_PARTS = 1024 };

struct fingerprint {
    int64_t bytes;
    struct digest sha256;
};

struct fingerprints {
    struct fingerprint *list;
    int count;
};

/* The sizes of a GGUF file, or in order of all the parts of one that is named NAME-00001-of-0000N.gguf. NULL gives
 * none. Fails with the cause, in which `what` names the file. The caller frees the list. */
struct fingerprints fingerprint_sizes(const char *what, const char *path);

/* Adds the hashes that they lack, which takes as long as reading them. */
void fingerprint_hash(const char *what, const char *path, struct fingerprints *files);

/* The path of a part, counted from 0, which the caller frees. */
char *fingerprint_path(const char *path, int part);

#endif
