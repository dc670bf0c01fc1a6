#include "cli/receipts/fingerprint.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "cli/host/model.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"
enum { MIB = 1 << 20 };

/* Where the part's number begins, or NULL. llama.cpp too finds the other parts by this name alone. */
static const char *numbers_in(const char *path) {
    const bool is_split = fnmatch("*-" NUMBER "-of-" NUMBER ".gguf", path, 0) == 0;
    return is_split ? path + strlen(path) - strlen("00001-of-00001.gguf") : NULL;
}

char *fingerprint_path(const char *path, int part) {
    const char *numbers = numbers_in(path);
    return numbers ? text_of("%.*s%05d%s", (int)(numbers - path), path, part + 1, strchr(numbers, '-'))
                   : text_of("%s", path);
}

struct fingerprints fingerprint_sizes(const char *what, const char *path) {
    const char *numbers = path ? numbers_in(path) : NULL;
    struct fingerprints files = {.count = numbers ? (int)strtol(strrchr(numbers, '-') + 1, NULL, 10) : path != NULL};
    if (numbers && (!starts_with(numbers, "00001") || files.count < 1 || files.count > MAX_MODEL_PARTS)) {
        fail("the %s %s is split: give its part 00001, of at most %d", what, path, MAX_MODEL_PARTS);
    }
    files.list = allocate((size_t)files.count, sizeof *files.list);
    for (int i = 0; i < files.count; i++) {
        char *part = fingerprint_path(path, i);
        files.list[i].bytes = model_check_file(what, part);
        free(part);
    }
    return files;
}

static struct digest hash_file(const char *what, const char *path, int64_t bytes) {
    SHA256_CTX hash;
    SHA256_Init(&hash);
    int64_t done = 0;
    char *buffer = allocate(MIB, 1);
    FILE *file = fopen(path, "rb");
    while (file && !feof(file) && !ferror(file)) {
        progress("hashing, in MiB", (int)(done / MIB), (int)(bytes / MIB) + 1);
        const size_t size = fread(buffer, 1, MIB, file);
        SHA256_Update(&hash, buffer, size);
        done += (int64_t)size;
    }
    if (!file || ferror(file) || done != bytes) {
        fail("cannot read the %s %s: %s", what, path,
             file && feof(file) ? "it is still being written" : strerror(errno));
    }
    fclose(file);
    free(buffer);
    progress_clear();
    return digest_finish(&hash);
}

void fingerprint_hash(const char *what, const char *path, struct fingerprints *files) {
    for (int i = 0; i < files->count; i++) {
        if (!*files->list[i].sha256.text) {
            char *part = fingerprint_path(path, i);
            files->list[i].sha256 = hash_file(what, part, files->list[i].bytes);
            free(part);
        }
    }
}
