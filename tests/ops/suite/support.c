/* lockstep-support PAGE [PLUGIN]: asks the plugin what it takes, and writes the tables of docs/reference/ops.md. */
#include "tests/common/host.h"
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/formats.h"
#include "tests/ops/suite/releases.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char marker[] = "<!-- lockstep-support writes the rest of this page. -->\n";

enum { MOST_OPS = GGML_OP_COUNT + GGML_UNARY_OP_COUNT + GGML_GLU_OP_COUNT, SIZE = 256 };

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Every op of the host that computes, by name. */
static int list_ops(const char **names) {
    int count = 0;
    for (int op = 0; op < GGML_OP_COUNT; op++) {
        if (computes(&(tensor){.op = op}) && op != GGML_OP_UNARY && op != GGML_OP_GLU) {
            names[count++] = ggml_op_name(op);
        }
    }
    for (int op = 0; op < GGML_UNARY_OP_COUNT; op++) {
        names[count++] = ggml_unary_op_name(op);
    }
    for (int op = 0; op < GGML_GLU_OP_COUNT; op++) {
        names[count++] = ggml_glu_op_name(op);
    }
    qsort((void *)names, (size_t)count, sizeof *names, compare_names);
    return count;
}

/* The op's first case that should be accepted, or NULL. One in f16 would have no f32 for another type to replace. */
static struct problem *example_of(const char *op) {
    int count = 0;
    const struct test_case *cases = all_cases(&count);
    for (const struct test_case *c = cases; c < cases + count; c++) {
        if (strcmp(c->op, op) == 0 && !(c->flags & REFUSED) && strncmp(c->name, "f16/", 4) != 0) {
            return build_case(c, FOR_SUPPORT);
        }
    }
    return NULL;
}

static tensor retyped(tensor t, enum ggml_type type) {
    if (t.type == GGML_TYPE_F32) {
        t.type = type;
        for (int d = 0; d < GGML_MAX_DIMS; d++) {
            t.nb[d] = t.nb[d] / sizeof(float) * ggml_type_size(type);
        }
    }
    return t;
}

/* Whether the node is taken with `type` wherever it has f32. */
static bool takes_as(ggml_backend_dev_t device, const tensor *example, enum ggml_type type) {
    tensor node = retyped(*example, type);
    tensor sources[GGML_MAX_SRC];
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (node.src[i]) {
            sources[i] = retyped(*node.src[i], type);
            node.src[i] = &sources[i];
        }
    }
    return ggml_backend_dev_supports_op(device, &node);
}

/* The ops that mix types, which have a table of their own. */
#define USES(X)                                                                                                        \
    X(WEIGHTS, "`MUL_MAT`")                                                                                            \
    X(EXPERTS, "`MUL_MAT_ID`")                                                                                         \
    X(CACHE, "`FLASH_ATTN_EXT`")                                                                                       \
    X(LOOKUP, "`GET_ROWS`")                                                                                            \
    X(WRITE, "`SET_ROWS`")                                                                                             \
    X(TO_F32, "`CPY` to f32")                                                                                          \
    X(FROM_F32, "`CPY` from f32")
enum use { USES(ENUM_ITEM) USE_COUNT };
static const char *const use_names[] = {USES(NAME_ITEM)};

static bool mixes_types(const char *op) {
    char quoted[64];
    snprintf(quoted, sizeof quoted, "`%s`", op);
    bool found = false;
    for (int use = 0; use < USE_COUNT; use++) {
        found |= strstr(use_names[use], quoted) != NULL;
    }
    return found;
}

/* The node is made for a tensor of f32, which then takes the type's place: ggml cannot make the fork's types. */
static bool takes_for(ggml_backend_dev_t device, enum use use, enum ggml_type type) {
    struct problem *p = problem_new(0, FOR_SUPPORT);
    struct ggml_context *ctx = p->ctx;
    const int64_t ne[4] = {SIZE, SIZE, use == EXPERTS ? 2 : 1, 1};
    tensor *stored = problem_tensor(p, GGML_TYPE_F32, ne);
    tensor *x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, SIZE, use == EXPERTS ? 1 : SIZE);
    tensor *ids = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, x->ne[1]);
    tensor *node = use == WEIGHTS   ? ggml_mul_mat(ctx, stored, x)
                   : use == EXPERTS ? ggml_mul_mat_id(ctx, stored, x, ids)
                   : use == CACHE   ? ggml_flash_attn_ext(ctx, x, stored, stored, NULL, 1, 0, 0)
                   : use == LOOKUP  ? ggml_get_rows(ctx, stored, ids)
                   : use == WRITE   ? ggml_set_rows(ctx, stored, x, ids)
                   : use == TO_F32  ? ggml_cpy(ctx, stored, x)
                                    : ggml_cpy(ctx, x, stored);
    *stored = *problem_tensor(p, type, ne);
    if (node->view_src == stored || (use == LOOKUP && type == GGML_TYPE_I32)) {
        node->type = type;
        memcpy(node->nb, stored->nb, sizeof node->nb);
    }
    const bool taken = ggml_backend_dev_supports_op(device, node);
    problem_free(p);
    return taken;
}

static void write_formats(FILE *page, ggml_backend_dev_t device) {
    fputs("\n### Weights, caches and copies\n\n| Type |", page);
    for (int use = 0; use < USE_COUNT; use++) {
        fprintf(page, " %s |", use_names[use]);
    }
    fputs("\n|---|", page);
    for (int use = 0; use < USE_COUNT; use++) {
        fputs("---|", page);
    }
    for (int i = 0; i <= weight_type_count(); i++) {
        const enum ggml_type type = i < weight_type_count() ? weight_type(i) : GGML_TYPE_I32;
        fprintf(page, "\n| %s |", ggml_type_name(type));
        for (int use = 0; use < USE_COUNT; use++) {
            fputs(takes_for(device, use, type) ? " yes |" : " |", page);
        }
    }
    fputs("\n", page);
}

static const enum ggml_type plain_types[] = {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_I32};

/* A bit for each plain type that the op is taken in. */
static int types_taken(ggml_backend_dev_t device, const char *op) {
    struct problem *p = example_of(op);
    int taken = 0;
    for (int i = 0; p && i < COUNT(plain_types); i++) {
        taken |= takes_as(device, p->outputs[0], plain_types[i]) << i;
    }
    if (p) {
        problem_free(p);
    }
    return taken;
}

static void write_ops(FILE *page, ggml_backend_dev_t device) {
    const char *names[MOST_OPS];
    int taken[MOST_OPS];
    const int count = list_ops(names);
    for (int i = 0; i < count; i++) {
        taken[i] = mixes_types(names[i]) ? -1 : types_taken(device, names[i]);
    }
    fputs("\n### The other ops\n\n| Types | Ops |\n|---|---|\n", page);
    for (int set = (1 << COUNT(plain_types)) - 1; set >= 0; set--) {
        const char *gap = NULL;
        for (int i = 0; i < count; i++) {
            for (int type = 0; taken[i] == set && !gap && type < COUNT(plain_types); type++) {
                if (set >> type & 1) {
                    fprintf(page, "%s%s", set & ((1 << type) - 1) ? ", " : "| ", ggml_type_name(plain_types[type]));
                }
            }
            if (taken[i] == set) {
                fprintf(page, "%s`%s`", gap ? gap : set ? " | " : "| Declined | ", names[i]);
                gap = ", ";
            }
        }
        fputs(gap ? " |\n" : "", page);
    }
}

int main(int argc, char **argv) {
    static char text[1 << 16];
    FILE *page = argc == 2 || argc == 3 ? fopen(argv[1], "r") : NULL;
    if (!page) {
        die("usage: lockstep-support PAGE [PLUGIN], where PAGE is docs/reference/ops.md or a copy of it");
    }
    text[fread(text, 1, sizeof text - 1, page)] = 0;
    fclose(page);
    const char *end = strstr(text, marker);
    if (!end || !can_add_types()) {
        die("%s", end ? "this host's library admits no added types, so the fork's would be missing"
                      : "the page has no line that says where the tables go");
    }
    ggml_backend_dev_t device = host_reference_device(host_load(argv[2]));
    page = fopen(argv[1], "w");
    if (!page) {
        die("cannot write %s", argv[1]);
    }
    fwrite(text, 1, (size_t)(end - text) + strlen(marker), page);
    write_formats(page, device);
    write_ops(page, device);
    if (fclose(page)) {
        die("cannot write %s", argv[1]);
    }
    return 0;
}
