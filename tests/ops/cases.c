#include "tests/ops/cases.h"

#include <stdarg.h>
#include <string.h>

enum { MAX_CASES = 16384 };

static struct test_case cases[MAX_CASES];
static int n_cases;

void add_case(const char *op, unsigned flags, builder *build, const void *params, size_t size,
              const char *format, ...) {
    struct test_case c = {.op = op, .flags = flags, .build = build};
    va_list args;
    va_start(args, format);
    const int length = vsnprintf(c.name, sizeof c.name, format, args); // NOLINT(clang-analyzer-valist.*)
    va_end(args);
    GGML_ASSERT(n_cases < MAX_CASES && length < (int)sizeof c.name);
    int place = n_cases;
    for (int i = 0; i < n_cases; i++) {
        if (strcmp(cases[i].op, op) != 0) {
            continue;
        }
        /* Sweeps cross, and a name spells out every parameter, so this is the same case. */
        if (strcmp(cases[i].name, c.name) == 0) {
            cases[i].flags |= flags;
            return;
        }
        place = i + 1;
    }
    c.params = duplicate(params, size);
    memmove(&cases[place + 1], &cases[place], (size_t)(n_cases++ - place) * sizeof c);
    cases[place] = c;
}

const struct test_case *all_cases(int *count) {
    if (n_cases == 0) {
        /* The simplest come first: a GPU fault ends the run. */
        add_map_cases();
        add_copy_cases();
        add_row_cases();
        add_rope_cases();
        add_model_cases();
        add_matmul_cases();
        add_attention_cases();
        add_fusion_cases();
        add_hadamard_cases();
        add_layer_cases();
    }
    *count = n_cases;
    return cases;
}

struct problem *build_case(const struct test_case *c, enum purpose purpose) {
    const uint64_t seed = hash_bytes(hash_bytes(0, c->op, strlen(c->op)), c->name, strlen(c->name));
    struct problem *p = problem_new(seed, c->flags & REFUSED ? FOR_SUPPORT : purpose);
    c->build(p, c->params);
    return p;
}
