/* The dequantizers: GET_ROWS of every weight type against the host's, and of the ternary types against vectors
 * that were worked out from their specification. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"
#include "tests/ops/suite/twins.h"

#include <stdlib.h>
#include <string.h>

struct table {
    enum ggml_type type;
    int64_t ne[4];
    int count; /* of rows read from each matrix */
    enum form form;
    enum scales scales;
};

static void build_table(struct problem *p, const void *params) {
    const struct table *c = params;
    tensor *table = formed_weights(p, c->type, c->ne, c->form, c->scales);
    tensor *indices = random_indices(p, GGML_TYPE_I32, c->ne[1], c->count, c->ne[2], c->ne[3]);
    problem_output(p, ggml_get_rows(p->ctx, table, indices));
}

static void add_table(struct table c) {
    ADD_CASE("GET_ROWS", SMALL, build_table, &c, "blocks/%s/%s/n%d%s%s/", ggml_type_name(c.type), shape_name(c.ne).text,
             c.count, form_names[c.form], c.scales == SCALES_WILD ? "/wild-scales" : "");
}

static void add_tables(enum ggml_type type) {
    const int64_t block = ggml_blck_size(type);
    add_table((struct table){type, {block, 7, 1, 1}, 9, FORM_DENSE, SCALES_SANE});
    add_table((struct table){type, {3 * block, 9, 3, 2}, 5, FORM_PADDED, SCALES_SANE});
    add_table((struct table){type, {3 * block, 9, 3, 2}, 5, FORM_PERMUTED, SCALES_SANE});
    /* Enough to hold each of 2,048 grid entries, or each of 256 scale bytes, 16 times on average. */
    add_table((struct table){type, {2048, 128, 1, 1}, 128, FORM_DENSE, SCALES_WILD});
}

/* One block in hex, in which "55*3" repeats a byte, and the multiples of its scale that it decodes to. A
 * pattern of digits gives the multiples plus one, and its last digit goes on to the end of the block. */
struct vector {
    enum ggml_type type;
    float scale;
    const char *name, *bytes, *pattern;
};

#define THIRD 0.333251953125F
#define TWO_BITS "6a 80 96 16 81 02 08 54 2a 54 85 08 2a 18 62 98"
static const char table_s[] = "S", table_t[] = "T";
static const struct vector vectors[] = {
    {TYPE_Q1_0, THIRD, "worked", "55 35 d6 a9 b1 6a 97 8d a3 02 00 20 cb 36 cf 09 ea c4", table_s},
    {TYPE_Q1_0, 1, "minus-ones", "00 3c 00*16", "0"},
    {TYPE_Q2_0, THIRD, "worked", "55 35 " TWO_BITS, table_t},
    {TYPE_Q2_0, THIRD, "code-3", "55 35 e4 55*15", "01231"},
    {TYPE_Q2_0, 1, "ties", "00 3c 4a 55*15", "2201"},
    {TYPE_PQ2_0, THIRD, "worked", "55 35 " TWO_BITS " 60 94 21 a8 91 18 95 90 21 09 96 91 1a a2 a8 44", table_t},
    {TYPE_PQ2_0, THIRD, "code-3", "55 35 e4 ff*31", "0123"},
    {TYPE_PQ2_0, 1, "ones", "00 3c aa*32", "2"},
    {TYPE_PTQ1_0, THIRD, "worked",
     "e1 c4 c7 90 39 11 0e b7 bc 98 5e c1 ab 8e 78 25 84 22 89 ea 0f be 78 42 39 f1 55 35", table_t},
    {TYPE_PTQ1_0, 1, "ones", "ff*24 fd fd 00 3c", "2"},
    {TYPE_PTQ1_0, 1, "minus-ones", "00*26 00 3c", "0"},
    {TYPE_PTQ1_0, 1, "ties", "d5 d5 2b 80*21 7f 7f 00 3c", "2201"},
};

static void parse_block(const char *text, uint8_t *bytes, size_t size) {
    for (char *end = NULL; *text; text = end) {
        const long byte = strtol(text, &end, 16);
        const size_t count = *end == '*' ? strtoul(end + 1, &end, 10) : 1;
        GGML_ASSERT(count <= size);
        memset(bytes, (int)byte, count);
        bytes += count;
        size -= count;
    }
    GGML_ASSERT(size == 0);
}

/* Tables S and T come from one congruential sequence. */
static void expand_pattern(const struct vector *c, float *values, int64_t count) {
    const int64_t last = (int64_t)strlen(c->pattern) - 1;
    int z = 1;
    for (int64_t e = 0; e < count; e++) {
        z = (75 * z + 74) % 65537;
        const int digit = c->pattern == table_s   ? z >> 7 & 2
                          : c->pattern == table_t ? z % 3
                                                  : c->pattern[min64(e, last)] - '0';
        values[e] = (float)(digit - 1) * c->scale;
    }
}

static tensor *all_rows(struct problem *p, tensor *table) {
    return ggml_get_rows(p->ctx, table, positions_from(p, 0, table->ne[1]));
}

/* The oracle holds the result to the host's dequantizer, and the twin holds it to the vector. */
static void build_vector(struct problem *p, const void *params) {
    const struct vector *c = params;
    const int64_t length = ggml_blck_size(c->type);
    tensor *block = problem_input(p, c->type, length, 1, 1, 1);
    parse_block(c->bytes, host_data(p, block), ggml_nbytes(block));
    tensor *decoded = problem_output(p, all_rows(p, block));
    tensor *want = problem_input(p, GGML_TYPE_F32, length, 1, 1, 1);
    expand_pattern(c, host_data(p, want), length);
    add_twin(p, CHECK_ORACLE, all_rows(p, want), decoded, "the vector's values, row", 0);
}

/* No five digits are written as one of these bytes. Each decodes like the byte below it. */
static const uint8_t unwritten[] = {0x01, 0x14, 0x28, 0x3c, 0x4f, 0x63, 0x77, 0x8a, 0x9e, 0xb2, 0xc5, 0xd9, 0xed};

static tensor *unwritten_rows(struct problem *p, enum ggml_type type, int less) {
    tensor *table = problem_input(p, type, ggml_blck_size(type), COUNT(unwritten), 1, 1);
    for (int64_t row = 0; row < table->ne[1]; row++) {
        uint8_t *block = (uint8_t *)host_data(p, table) + row * table->nb[1];
        set_half_scale(type, memset(block, unwritten[row] - less, table->nb[1]), ggml_fp32_to_fp16(THIRD));
    }
    return all_rows(p, table);
}

static void build_unwritten(struct problem *p, const void *params) {
    const enum ggml_type type = *(const enum ggml_type *)params;
    tensor *decoded = problem_output(p, unwritten_rows(p, type, 0));
    add_twin(p, CHECK_ORACLE, unwritten_rows(p, type, 1), decoded, "the bytes less", 1);
}

static void add_unwritten(enum ggml_type type) {
    ADD_CASE("GET_ROWS", SMALL, build_unwritten, &type, "vector/%s/unwritten-bytes/", ggml_type_name(type));
}

struct impostor {
    enum ggml_op op;
    enum ggml_type type;
};

static void build_impostor(struct problem *p, const void *params) {
    const struct impostor *c = params;
    tensor *w = problem_input(p, c->type, 256, 16, 1, 1);
    tensor *x = problem_input(p, GGML_TYPE_F32, 256, 1, 1, 1);
    tensor *ids = positions_from(p, 0, 1);
    problem_output(p, c->op == GGML_OP_GET_ROWS  ? ggml_get_rows(p->ctx, w, ids)
                      : c->op == GGML_OP_MUL_MAT ? ggml_mul_mat(p->ctx, w, x)
                                                 : ggml_mul_mat_id(p->ctx, w, x, ids));
}

static void add_impostors(enum ggml_type type) {
    static const enum ggml_op ops[] = {GGML_OP_GET_ROWS, GGML_OP_MUL_MAT, GGML_OP_MUL_MAT_ID};
    for (int64_t i = 0; i < COUNT(ops); i++) {
        const struct impostor c = {ops[i], type};
        ADD_CASE(ggml_op_name(c.op), SMALL | REFUSED, build_impostor, &c, "unknown-blocks/%s/%d-in-%d/",
                 ggml_type_name(type), (int)ggml_blck_size(type), (int)ggml_type_size(type));
    }
}

void add_format_cases(void) {
    for (int i = 0; i < weight_type_count(); i++) {
        if (ggml_is_quantized(weight_type(i))) {
            add_tables(weight_type(i));
        }
    }
    for (const struct vector *c = vectors; c < vectors + COUNT(vectors); c++) {
        if (!is_added_type(c->type) || can_add_types()) {
            ADD_CASE("GET_ROWS", SMALL, build_vector, c, "vector/%s/%s/", ggml_type_name(c->type), c->name);
        }
    }
    add_unwritten(GGML_TYPE_TQ1_0);
    add_impostors(GGML_TYPE_Q8_K); /* the CPU's activations, never weights */
    if (can_add_types()) {
        add_unwritten(TYPE_PTQ1_0);
        add_impostors(TYPE_OLD_Q2_0);
        add_impostors(TYPE_LONG_Q2_0);
        add_impostors(TYPE_FAT_PTQ1_0);
    }
}
