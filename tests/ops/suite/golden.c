#include "tests/ops/suite/golden.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct entry {
    char op[32], name[112];
    uint64_t inputs, outputs;
};

struct golden {
    int version, count;
    char device[128];
    struct entry *entries;
};

struct golden *golden_new(int numerics_version, const char *device) {
    struct golden *golden = allocate(sizeof *golden);
    golden->version = numerics_version;
    snprintf(golden->device, sizeof golden->device, "%s", device);
    return golden;
}

void golden_free(struct golden *golden) {
    if (golden) {
        free(golden->entries);
    }
    free(golden);
}

static void append(struct golden *golden, const struct entry *entry) {
    struct entry *entries = realloc(golden->entries, (size_t)(golden->count + 1) * sizeof *entry);
    if (!entries) {
        die("no memory for the hashes");
    }
    entries[golden->count++] = *entry;
    golden->entries = entries;
}

static int by_op_and_name(const void *left, const void *right) {
    const struct entry *a = left;
    const struct entry *b = right;
    const int order = strcmp(a->op, b->op);
    return order ? order : strcmp(a->name, b->name);
}

static void sort(const struct golden *golden) {
    if (golden->entries) {
        qsort(golden->entries, (size_t)golden->count, sizeof *golden->entries, by_op_and_name);
    }
}

struct golden *golden_read(const char *path, int numerics_version) {
    FILE *file = fopen(path, "r");
    if (!file) {
        die("cannot read %s: %s", path, strerror(errno));
    }
    struct golden *golden = golden_new(0, "");
    if (fscanf(file, "numerics %d %*s %127[^\r\n]", &golden->version, golden->device) != 2) {
        die("%s does not start with a numerics version and a device's name", path);
    }
    if (golden->version != numerics_version) {
        die("%s holds numerics version %d and the plugin has %d: record it again", path, golden->version,
            numerics_version);
    }
    struct entry entry;
    int fields = 0;
    while ((fields = fscanf(file, "%31s %111s %" SCNx64 " %" SCNx64, entry.op, entry.name, &entry.inputs,
                            &entry.outputs)) == 4) {
        append(golden, &entry);
    }
    if (fields != EOF) {
        die("%s: line %d is not an op, a case and two hashes", path, golden->count + 3);
    }
    fclose(file);
    sort(golden);
    return golden;
}

static struct entry entry_for(const struct test_case *c, const struct verdict *verdict) {
    struct entry entry = {.inputs = verdict->input_hash, .outputs = verdict->output_hash};
    snprintf(entry.op, sizeof entry.op, "%s", c->op);
    snprintf(entry.name, sizeof entry.name, "%s", c->name);
    return entry;
}

void golden_check(const struct golden *golden, const struct test_case *c, struct verdict *verdict) {
    const struct entry got = entry_for(c, verdict);
    const struct entry *want =
        golden->entries ? bsearch(&got, golden->entries, (size_t)golden->count, sizeof got, by_op_and_name) : NULL;
    if (!want) {
        report(verdict, CHECK_GOLDEN, "no hash for this case: record again");
    } else if (want->inputs != got.inputs) {
        report(verdict, CHECK_GOLDEN, "the inputs are not those recorded: record again");
    } else if (want->outputs != got.outputs) {
        report(verdict, CHECK_GOLDEN, "hash %016" PRIx64 ", but %016" PRIx64 " on %s", got.outputs, want->outputs,
               golden->device);
    }
}

void golden_add(struct golden *golden, const struct test_case *c, const struct verdict *verdict) {
    const struct entry entry = entry_for(c, verdict);
    append(golden, &entry);
}

void golden_write(const struct golden *golden, const char *path) {
    char *partial = NULL;
    FILE *file = asprintf(&partial, "%s.part", path) < 0 ? NULL : fopen(partial, "w");
    if (!file) {
        die("cannot write %s: %s", path, strerror(errno));
    }
    sort(golden);
    fprintf(file, "numerics %d\ndevice %s\n", golden->version, golden->device);
    for (int i = 0; i < golden->count; i++) {
        const struct entry *entry = &golden->entries[i];
        fprintf(file, "%s %s %016" PRIx64 " %016" PRIx64 "\n", entry->op, entry->name, entry->inputs, entry->outputs);
    }
    if (ferror(file) || fclose(file) != 0 || rename(partial, path) != 0) {
        die("cannot write %s: %s", path, strerror(errno));
    }
    free(partial);
}
