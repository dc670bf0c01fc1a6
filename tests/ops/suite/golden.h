/* Recorded hashes, which let any machine check that it computes the same bits. */
#ifndef LS_TESTS_GOLDEN_H
#define LS_TESTS_GOLDEN_H

#include "tests/ops/cases/cases.h"

struct golden;

struct golden *golden_new(int numerics_version, const char *device);
void golden_free(struct golden *golden);

/* Ends the program when the file is missing, malformed or of another numerics version. */
struct golden *golden_read(const char *path, int numerics_version);
void golden_check(const struct golden *golden, const struct test_case *c, struct verdict *verdict);

void golden_add(struct golden *golden, const struct test_case *c, const struct verdict *verdict);

/* Lines are sorted, so that the files of shards merge into the same one.
 * Replaces the file only once the new one is complete. */
void golden_write(const struct golden *golden, const char *path);

#endif
