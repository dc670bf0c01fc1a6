#include "cli/common/file.h"

#include "cli/common/utf8.h"
#include "cli/common/util.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Reads at most one byte more than `most_bytes`, and adds a NUL. Returns NULL if the file cannot be read. */
static char *read_bytes(const char *path, size_t most_bytes, size_t *size) {
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    if (!file) {
        return NULL;
    }
    char *bytes = allocate(most_bytes + 2, 1);
    *size = fread(bytes, 1, most_bytes + 1, file);
    const int cause = ferror(file) ? errno : 0;
    fclose(file);
    if (cause) {
        free(bytes);
    }
    errno = cause;
    return cause ? NULL : bytes;
}

static char *without_mark(char *text) {
    const size_t mark = strlen(BYTE_ORDER_MARK);
    return starts_with(text, BYTE_ORDER_MARK) ? memmove(text, text + mark, strlen(text) - mark + 1) : text;
}

char *file_try_text(const char *path, size_t most_bytes) {
    size_t size = 0;
    char *text = read_bytes(path, most_bytes, &size);
    if (text && (size > most_bytes || strlen(text) < size)) {
        free(text);
        errno = 0;
        return NULL;
    }
    return text ? without_mark(text) : NULL;
}

char *file_read_text(const char *what, const char *path, size_t most_bytes) {
    size_t size = 0;
    char *text = read_bytes(path, most_bytes, &size);
    if (!text) {
        fail("cannot read the %s %s: %s", what, path, strerror(errno));
    }
    if (starts_with(text, "GGUF") && strlen(text) < size) {
        fail("the %s %s is a GGUF file; the model comes first", what, path);
    }
    if (size > most_bytes) {
        fail("the %s %s is too large: the limit is %zu MiB", what, path, most_bytes >> 20);
    }
    if (is_utf16(text)) {
        fail("the %s %s is UTF-16; save it as UTF-8", what, path);
    }
    if (strlen(text) < size) {
        fail("the %s %s is not UTF-8 text: byte %zu is zero", what, path, strlen(text) + 1);
    }
    return without_mark(text);
}

static char *folder_of(const char *path) {
    char *copy = text_of("%s", path);
    char *folder = text_of("%s", dirname(copy));
    free(copy);
    return folder;
}

void file_check_writable(const char *what, const char *path, bool replace) {
    struct stat status;
    const bool exists = lstat(path, &status) == 0;
    char *folder = folder_of(path);
    if ((!exists && errno != ENOENT) || access(folder, W_OK | X_OK) != 0) {
        fail("cannot write the %s %s: %s", what, path, strerror(errno));
    }
    free(folder);
    if (exists ? !S_ISREG(status.st_mode) : !*path || path[strlen(path) - 1] == '/' || strcmp(path, "-") == 0) {
        fail("cannot write the %s %s: it must be a regular file", what, path);
    }
    if (exists && !replace) {
        fail("%s exists; name another %s, or give --force to replace it", path, what);
    }
}

static bool rename_to_free_name(const char *draft, const char *path) {
    /* NFS lacks RENAME_NOREPLACE and FAT lacks hard links, so both ways are tried. */
    return renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_NOREPLACE) == 0 ||
           (errno != EEXIST && link(draft, path) == 0 && unlink(draft) == 0);
}

void file_write(const char *what, const char *path, const char *text, bool replace) {
    char *folder = folder_of(path);
    char *draft = text_of("%s/lockstep-%s-XXXXXX", folder, what);
    const mode_t mask = umask(0);
    umask(mask);
    const int descriptor = mkstemp(draft);
    if (descriptor < 0) {
        fail("cannot write the %s %s: %s", what, path, strerror(errno));
    }
    fchmod(descriptor, 0666 & ~mask);
    if (dprintf(descriptor, "%s", text) < 0 || fsync(descriptor) != 0 || close(descriptor) != 0) {
        const int cause = errno;
        unlink(draft);
        fail("cannot write the %s %s: %s", what, path, strerror(cause));
    }
    if (replace ? rename(draft, path) != 0 : !rename_to_free_name(draft, path)) {
        fail("cannot write the %s %s: %s. It is kept as %s.", what, path, strerror(errno), draft);
    }
    free(draft);
    free(folder);
}
