/* The suite bounds a mean error over well-behaved inputs. Here a node may have one element, the difference of two large
 * sums, so each element is held to a distance that grows with the operands. */
#include "tests/ops/graphs/judge.h"

#include "tests/ops/oracle/oracle.h"

#include <math.h>
#include <stdlib.h>

/* An error may be so many times the root of the suite's bound. */
#define DEVIATIONS 4
#define HUGE_OPERAND 1e4
#define LARGEST_F16 65504

struct census census;

/* The linker sends check.c's calls of oracle_check to the second. */
void __real_oracle_check(const struct problem *p, const tensor *node, const uint8_t *got, struct verdict *verdict);
void __wrap_oracle_check(const struct problem *p, const tensor *node, const uint8_t *got, struct verdict *verdict);

/* Whether the node reads the values of this source. -infinity has a meaning in a mask. */
static bool is_operand(const tensor *node, int i) {
    const bool is_mask = (node->op == GGML_OP_SOFT_MAX && i == 1) || (node->op == GGML_OP_FLASH_ATTN_EXT && i == 3);
    const bool is_target = (node->op == GGML_OP_CPY && i == 1) || (node->op == GGML_OP_SET_ROWS && i == 2);
    const tensor *t = node->src[i];
    return t && t->type != GGML_TYPE_I32 && t->type != GGML_TYPE_I64 && !is_mask && !is_target;
}

/* Infinity if an element is NaN. */
static double largest_in(const struct problem *p, const tensor *t) {
    float *values = allocate((size_t)t->ne[0] * sizeof *values);
    double largest = 0;
    for (int64_t row = 0; row < ggml_nrows(t); row++) {
        read_row(p, t, row_index(t, row), values);
        for (int64_t i = 0; i < t->ne[0]; i++) {
            largest = isnan(values[i]) ? INFINITY : fmax(largest, fabsf(values[i]));
        }
    }
    free(values);
    return largest;
}

/* The size of what is rounded on the way to an element, given the largest magnitude in each source. */
static double working_size(const tensor *node, const double largest[GGML_MAX_SRC]) {
    const double terms = sqrt((double)node->src[0]->ne[0]);
    switch (node->op) {
    case GGML_OP_MUL_MAT:
    case GGML_OP_MUL_MAT_ID: return largest[0] * largest[1] * fmax(terms / 4, 1) + 1e-4 * largest[1];
    case GGML_OP_FLASH_ATTN_EXT: return largest[2] * (1 + largest[0] * largest[1] * terms / 256);
    case GGML_OP_SUM_ROWS:
    case GGML_OP_SUM:
    case GGML_OP_CUMSUM: return largest[0] * terms;
    case GGML_OP_GLU: return fmax(largest[0], 1) * fmax(largest[0], largest[1]);
    case GGML_OP_NORM:
    case GGML_OP_GROUP_NORM: return largest[0] * 10; /* over the root of epsilon */
    default: return fmax(largest[0], 0x1p-14);
    }
}

static bool is_near(const tensor *node, double got, double want, double tolerance) {
    const bool may_overflow = fabs(want) > (node->type == GGML_TYPE_F16 ? LARGEST_F16 : 3e38);
    return isnan(want) ? isnan(got) : fabs(got - want) <= tolerance || (may_overflow && !isfinite(got));
}

static void check_elements(const struct problem *p, const tensor *node, const uint8_t *got, double size,
                           struct verdict *verdict) {
    const struct row_oracle oracle = row_oracle_for(p, node);
    const int64_t longest = longest_row(node);
    float *room = allocate((size_t)longest * 2 * sizeof *room);
    double *want = allocate((size_t)node->ne[0] * sizeof *want);
    for (int64_t row = 0; oracle.evaluate && row < ggml_nrows(node); row++) {
        oracle.evaluate(&(struct row_query){p, node, row_index(node, row), want, room, room + longest});
        decode_row(node, got, row_index(node, row), room);
        for (int64_t i = 0; i < node->ne[0]; i++) {
            const double tolerance = DEVIATIONS * sqrt(oracle.bound) * (size + (isfinite(want[i]) ? fabs(want[i]) : 0));
            if (!is_near(node, room[i], want[i], tolerance)) {
                report(verdict, CHECK_ORACLE, "%s: element %lld of row %lld is %.8g, want %.8g within %.2g",
                       ggml_op_desc(node), (long long)i, (long long)row, room[i], want[i], tolerance);
            }
        }
    }
    free(want);
    free(room);
}

static void count_node(const tensor *node) {
    bool strided = !ggml_is_contiguous(node);
    bool from_empty = false;
    for (tensor *const *src = node->src; *src; src++) {
        strided |= !ggml_is_contiguous(*src);
        from_empty |= ggml_is_empty(*src);
    }
    const bool binary =
        node->op == GGML_OP_ADD || node->op == GGML_OP_SUB || node->op == GGML_OP_MUL || node->op == GGML_OP_DIV;
    census.nodes++;
    census.strided += strided;
    census.broadcast += binary && !ggml_are_same_shape(node, node->src[1]);
    census.in_place += node->view_src != NULL;
    census.empty += ggml_is_empty(node);
    census.from_empty += from_empty && !ggml_is_empty(node);
}

void __wrap_oracle_check(const struct problem *p, const tensor *node, const uint8_t *got, struct verdict *verdict) {
    count_node(node);
    if (ggml_is_empty(node)) {
        const struct slot *slot = slot_of(p, node);
        if (slot->now && !ggml_is_empty(slot->tensor)) {
            report_bits(verdict, CHECK_ORACLE, "around an empty result", slot->tensor, got, slot->now);
        }
        return;
    }
    double largest[GGML_MAX_SRC] = {0};
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        largest[i] = is_operand(node, i) ? largest_in(p, node->src[i]) : 0;
        if (largest[i] > HUGE_OPERAND) {
            census.unjudged++;
            return;
        }
    }
    check_elements(p, node, got, working_size(node, largest), verdict);
    __real_oracle_check(p, node, got, verdict); /* the exact ops, and the bytes around a view */
}
