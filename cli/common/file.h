/* Small files, read and written whole. Each function fails with the cause; `what` names the file in it. */
#ifndef LS_CLI_FILE_H
#define LS_CLI_FILE_H

#include <stdbool.h>
#include <stddef.h>

/* Returns the text of a file, or of standard input for "-", without its byte order mark. It holds no NUL. The caller
 * frees it. */
char *file_read_text(const char *what, const char *path, size_t most_bytes);

/* Works like file_read_text, but returns NULL where that fails. errno is then 0 if the file could be read. */
char *file_try_text(const char *path, size_t most_bytes);

/* Fails where file_write would, so that no work is done in vain. */
void file_check_writable(const char *what, const char *path, bool replace);

/* The file appears whole or not at all. If it cannot take its name, it stays under one that the error gives. */
void file_write(const char *what, const char *path, const char *text, bool replace);

#endif
