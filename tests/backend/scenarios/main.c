/* lockstep-scenarios: the plugin's behaviour apart from its arithmetic. See docs/internals/testing.md. */
#include "tests/backend/scenarios/faults.h"
#include "tests/backend/scenarios/scenario.h"

#include <getopt.h>
#include <ggml-alloc.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] = "usage: lockstep-scenarios [--plugin LIB] [--device NAME] [--plant FAULT] [SCENARIO...]\n";

enum { SHOWN = 5 };
enum {
    NEEDS_GPU = 1,
    BY_NAME = 2, /* runs only when it is named */
    GUARD = 4,   /* likewise, since it passes only under one value of LOCKSTEP_GUARD */
    MISUSE = 8,  /* likewise, since it is a fault for a sanitizer to find */
    OWN_BACKENDS = 16,
};

static const struct entry {
    const char *name;
    scenario *run;
    unsigned flags;
} entries[] = {
    {"device", check_device, 0},
    {"declines", check_declines, 0},
    {"buffers", check_buffers, 0},
    {"async", check_async, 0},
    {"pinned", check_pinned, 0},
    {"events", check_events, 0},
    {"between", check_between, 0},
    {"operands", check_operands, 0},
    {"empty", check_empty, 0},
    {"replay", check_replay, 0},
    {"rotation", check_rotation, 0},
    {"threads", check_threads, 0},
    {"launches", check_launches, 0},
    {"numerics1", check_numerics1, 0},
    {"out-of-memory", check_out_of_memory, 0},
    {"allocations", check_allocations, OWN_BACKENDS},
    {"bad-indices", check_bad_indices, 0},
    {"huge-mask", check_huge_mask, NEEDS_GPU},
    {"wild-pointer", check_wild_pointer, NEEDS_GPU | BY_NAME}, /* the process cannot use the GPU afterwards */
    {"read-past-end", check_read_past_end, GUARD},
    {"write-past-end", check_write_past_end, GUARD},
    {"weights-past-end", check_weights_past_end, GUARD},
    {"scratch-past-end", check_scratch_past_end, GUARD},
    {"read-before-start", check_read_before_start, GUARD},
    {"write-before-start", check_write_before_start, GUARD},
    {"scratch-before-start", check_scratch_before_start, GUARD},
    {"unwritten", check_unwritten, GUARD},
    {"scratch-at-end", check_scratch_at_end, GUARD},
    {"scratch-at-start", check_scratch_at_start, GUARD},
    {"scratch-unwritten", check_scratch_unwritten, GUARD},
    {"exact-sizes", check_exact_sizes, GUARD},
    {"freed-buffer", misuse_freed_buffer, MISUSE},
    {"odd-address", misuse_odd_address, MISUSE},
    {"lost-backends", misuse_lost_backends, MISUSE},
    {"shared-backend", misuse_shared_backend, MISUSE},
};

static atomic_int failures;

bool expect(bool holds, const char *format, ...) {
    if (!holds && atomic_fetch_add(&failures, 1) < SHOWN) {
        char line[512];
        va_list args;
        va_start(args, format);
        vsnprintf(line, sizeof line, format, args); // NOLINT(clang-analyzer-valist.Uninitialized)
        va_end(args);
        printf("  %s\n", line);
    }
    return holds;
}

bool expect_bytes(const char *what, const void *got, const void *want, size_t size) {
    const uint8_t *a = got;
    const uint8_t *b = want;
    if (memcmp(a, b, size) == 0) {
        return true;
    }
    size_t count = 0;
    size_t first = 0;
    for (size_t i = size; i-- > 0;) {
        count += a[i] != b[i];
        first = a[i] != b[i] ? i : first;
    }
    return expect(false, "%s: %zu of %zu bytes differ, first at %zu: %02x want %02x", what, count, size, first,
                  a[first], b[first]);
}

struct ggml_cgraph *graph_of(struct ggml_context *ctx, tensor *node) {
    struct ggml_cgraph *graph = ggml_new_graph_custom(ctx, 16, false);
    ggml_build_forward_expand(graph, node);
    return graph;
}

ggml_backend_buffer_t place_all(struct ggml_context *ctx, ggml_backend_buffer_type_t type) {
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors_from_buft(ctx, type);
    if (!buffer) {
        die("no memory in %s", ggml_backend_buft_name(type));
    }
    return buffer;
}

ggml_backend_buffer_t pinned_buffer(ggml_backend_dev_t device, size_t size) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_host_buffer_type(device);
    ggml_backend_buffer_t buffer = type ? ggml_backend_buft_alloc_buffer(type, size) : NULL;
    if (!buffer) {
        die("%s gives no pinned memory", ggml_backend_dev_name(device));
    }
    return buffer;
}

uint8_t *random_bytes(uint64_t seed, size_t size) {
    struct rng rng = {seed};
    uint8_t *bytes = allocate(size + sizeof(uint64_t));
    for (size_t i = 0; i < size; i += sizeof(uint64_t)) {
        memcpy(bytes + i, &(uint64_t){rng_next(&rng)}, sizeof(uint64_t));
    }
    return bytes;
}

static const struct entry *find_entry(const char *name) {
    for (const struct entry *entry = entries; entry < entries + COUNT(entries); entry++) {
        if (strcmp(entry->name, name) == 0) {
            return entry;
        }
    }
    die("unknown scenario \"%s\"; --help lists them", name);
}

static bool passes(const struct entry *entry, struct stage *stage) {
    if (entry->flags & NEEDS_GPU && !stage->on_gpu) {
        printf("skipped %s: no GPU\n", entry->name);
        return true;
    }
    failures = 0;
    stage->backend = entry->flags & OWN_BACKENDS ? NULL : host_start(stage->device);
    entry->run(stage);
    ggml_backend_free(stage->backend);
    printf("%s %s\n", failures ? "FAIL" : "ok", entry->name);
    return !failures;
}

static void print_names(unsigned kind) {
    for (int64_t i = 0; i < COUNT(entries); i++) {
        if ((entries[i].flags & (GUARD | MISUSE)) == kind) {
            printf(" %s", entries[i].name);
        }
    }
}

static void print_help(void) {
    printf("%sscenarios:", usage);
    print_names(0);
    printf("\nguards:");
    print_names(GUARD);
    printf("\nmisuses:");
    print_names(MISUSE);
    printf("\nfaults:");
    for (int i = 0; fault_name(i); i++) {
        printf(" %s", fault_name(i));
    }
    printf("\n--describe prints the devices and features, and runs nothing\n");
}

int main(int argc, char **argv) {
    enum { PLUGIN, DEVICE, PLANT, DESCRIBE, OPTION_COUNT };
    static const struct option known[] = {{"plugin", 1, NULL, PLUGIN}, {"device", 1, NULL, DEVICE},
                                          {"plant", 1, NULL, PLANT},   {"describe", 0, NULL, DESCRIBE},
                                          {"help", 0, NULL, 'h'},      {NULL, 0, NULL, 0}};
    const char *options[OPTION_COUNT] = {NULL};
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int option = 0; (option = getopt_long(argc, argv, "h", known, NULL)) != -1;) {
        if (option == 'h') {
            print_help();
            return 0;
        }
        if (option >= OPTION_COUNT) {
            fputs(usage, stderr);
            return 2;
        }
        options[option] = option == DESCRIBE ? "" : optarg;
    }
    struct stage stage = {.reg = host_load(options[PLUGIN])};
    if (options[DESCRIBE]) {
        describe_registry(&stage);
        return 0;
    }
    stage.device = host_device(stage.reg, options[DEVICE]);
    stage.on_gpu = !host_is_reference(stage.device);
    if (options[PLANT] && !plant_fault(stage.device, options[PLANT])) {
        die("unknown fault \"%s\"; --help lists them", options[PLANT]);
    }
    bool passed = true;
    for (int i = optind; i < argc; i++) {
        passed &= passes(find_entry(argv[i]), &stage);
    }
    for (int64_t i = 0; optind == argc && i < COUNT(entries); i++) {
        passed &= entries[i].flags & (BY_NAME | GUARD | MISUSE) || passes(&entries[i], &stage);
    }
    return passed ? 0 : 1;
}
