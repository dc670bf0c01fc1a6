#include "tests/ops/oracle/oracle.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A costly node is checked on a sample of its rows. The bit checks cover the others. */
enum { OPERATIONS_PER_CORE = 10000000, FEWEST_ROWS = 8 };

/* A total would hide a bad row of small values, so each row long enough to average has a bound too. */
enum { ROW_SLACK = 8, SHORTEST_ROW = 16 };

struct row_error {
    int64_t row;
    double error, energy, floor; /* sums of squares */
    int64_t worst;               /* the element farthest off, with its values */
    double got, want;
};

struct scan {
    const struct problem *p;
    const tensor *node;
    const uint8_t *got;
    struct row_oracle oracle;
    struct row_error *rows;
};

static double squared_error(double got, double want) {
    if (isfinite(want)) {
        return isfinite(got) ? (got - want) * (got - want) : INFINITY;
    }
    return (isnan(want) ? isnan(got) : !isfinite(got)) ? 0 : INFINITY;
}

int64_t longest_row(const tensor *node) {
    int64_t longest = node->ne[0];
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        longest = node->src[i] ? max64(longest, node->src[i]->ne[0]) : longest;
    }
    return longest;
}

static void measure_rows(void *arg, int64_t begin, int64_t end) {
    const struct scan *scan = arg;
    const tensor *node = scan->node;
    const int64_t longest = longest_row(node);
    float *room = allocate((size_t)longest * 2 * sizeof *room);
    double *want = allocate((size_t)node->ne[0] * sizeof *want);
    for (struct row_error *row = scan->rows + begin; row < scan->rows + end; row++) {
        const struct row_index at = row_index(node, row->row);
        scan->oracle.evaluate(&(struct row_query){scan->p, node, at, want, room, room + longest});
        decode_row(node, scan->got, at, room);
        row->floor = scan->oracle.faint * scan->oracle.faint * (double)node->ne[0];
        double largest = -1;
        for (int64_t i = 0; i < node->ne[0]; i++) {
            const double error = squared_error(room[i], want[i]);
            row->error += error;
            row->energy += isfinite(want[i]) ? want[i] * want[i] : 0;
            if (error > largest) {
                largest = error;
                row->worst = i;
                row->got = room[i];
                row->want = want[i];
            }
        }
    }
    free(want);
    free(room);
}

static double nmse(double error, double energy) {
    return error == 0 ? 0 : error / energy;
}

static double row_nmse(const struct row_error *row) {
    return nmse(row->error, fmax(row->energy, row->floor));
}

static void check_rows(struct scan scan, struct verdict *verdict) {
    const tensor *node = scan.node;
    const int64_t total = ggml_nrows(node);
    const int64_t affordable = (OPERATIONS_PER_CORE / scan.oracle.cost + 1) * core_count();
    const int64_t count = min64(total, max64(FEWEST_ROWS, affordable));
    scan.rows = allocate((size_t)count * sizeof *scan.rows);
    for (int64_t i = 1; i < count; i++) {
        scan.rows[i].row = i * (total - 1) / (count - 1);
    }
    parallel_for(count, scan.oracle.cost, measure_rows, &scan);

    const struct row_error *worst = scan.rows;
    double error = 0;
    double energy = 0;
    for (const struct row_error *row = scan.rows; row < scan.rows + count; row++) {
        error += row->error;
        energy += row->energy;
        worst = row_nmse(row) > row_nmse(worst) ? row : worst;
    }
    const double overall = nmse(error, energy);
    const double worst_row = node->ne[0] < SHORTEST_ROW ? overall : row_nmse(worst);
    verdict->nmse = fmax(verdict->nmse, overall);
    verdict->worst_row = fmax(verdict->worst_row, worst_row);
    if (!(overall <= scan.oracle.bound && worst_row <= scan.oracle.bound * ROW_SLACK)) {
        const struct row_index at = row_index(node, worst->row);
        report(verdict, CHECK_ORACLE,
               "%s: NMSE %.2g (bound %.2g), worst row %.2g: [%" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64
               "] %.8g want %.8g",
               ggml_op_desc(node), overall, scan.oracle.bound, worst_row, worst->worst, at.i1, at.i2, at.i3, worst->got,
               worst->want);
    }
    free(scan.rows);
}

void oracle_check(const struct problem *p, const tensor *node, const uint8_t *got, struct verdict *verdict) {
    const struct row_oracle oracle = row_oracle_for(p, node);
    if (oracle.evaluate && !p->bits_only) {
        check_rows((struct scan){p, node, got, oracle, NULL}, verdict);
    }
    if (oracle.evaluate && !node->view_src) {
        return;
    }
    /* The whole slot is compared, so that a write to a view must leave the bytes around it alone. */
    const struct slot *slot = slot_of(p, node);
    const size_t size = ggml_nbytes(slot->tensor);
    uint8_t *want = slot->now ? duplicate(slot->now, size) : allocate(size);
    if (oracle.evaluate) {
        uint8_t *result = pack(node, got);
        unpack(node, result, want);
        free(result);
    } else if (!model_oracle_bytes(p, node, want)) {
        oracle_bytes(p, node, want);
    }
    report_bits(verdict, CHECK_ORACLE, ggml_op_desc(node), slot->tensor, got, want);
    free(want);
}
