/* lockstep-tiles: the tile tables against the shapes that the plugin accepts. See docs/internals/testing.md. */
#include "tests/compat/tiles/audit.h"
#include "tests/ops/cases/cases.h"

#include <inttypes.h>
#include <string.h>

static enum audit_check parse_arguments(int argc, char **argv) {
    if (argc == 1) {
        return AUDIT_CHECK_COUNT;
    }
    if (argc != 3 || strcmp(argv[1], "--plant") != 0) {
        die("usage: lockstep-tiles [--plant CHECK]");
    }
    return choose("check", argv[2], audit_names, AUDIT_CHECK_COUNT);
}

/* Each count is a pair: plans that were not split, and plans that were. */
static void judge_row(struct audit *audit, const char *name, const int64_t swept[2], const int64_t tested[2]) {
    printf("%-26s %9" PRId64 " %9" PRId64 " %9" PRId64 " %9" PRId64 "\n", name, swept[0], swept[1], tested[0],
           tested[1]);
    if (!swept[0] && !swept[1]) {
        audit_fail(audit, AUDIT_ROWS_REACHED, "no shape reaches %s", name);
    }
    for (int split = 0; split < 2; split++) {
        if (swept[split] && !tested[split]) {
            audit_fail(audit, AUDIT_ROWS_TESTED, "no small case reaches %s %s", name, split ? "split" : "unsplit");
        }
    }
}

static void judge_rows(struct audit *audit, const struct usage *swept, const struct usage *small) {
    char name[48];
    printf("%-26s %9s %9s %9s %9s\n", "row", "shapes", "split", "cases", "split");
    for (int i = 0; i < LS_ATTENTION_TILES; i++) {
        const struct ls_attention_tile row = ls_attention_table[i];
        snprintf(name, sizeof name, "%s %dx%dx%d",
                 i == LS_PREFILL_ATTENTION ? "prefill"
                 : row.uses_wgmma          ? "wgmma"
                                           : "mma",
                 row.rows, row.values, row.keys);
        judge_row(audit, name, swept->attention_rows[i], small->attention_rows[i]);
    }
    for (int table = 0; table < LS_TABLE_COUNT; table++) {
        const struct ls_tile *rows = matmul_tables[table].rows;
        for (int i = 0; rows[i].tokens; i++) {
            snprintf(name, sizeof name, "%s %s %dx%d", matmul_tables[table].name, ls_tile_kernel_name(rows[i].kernel),
                     rows[i].rows, rows[i].tokens);
            judge_row(audit, name, swept->matmul_rows[table][i], small->matmul_rows[table][i]);
        }
    }
}

static void judge_splits(struct audit *audit, const struct usage *swept, const struct usage *tested) {
    for (int splits = 1; splits <= H100_SMS; splits++) {
        if (swept->split_counts[splits] && !tested->split_counts[splits]) {
            audit_fail(audit, AUDIT_SPLITS_TESTED, "no case has its keys in %d splits", splits);
        }
    }
    if (swept->in_several_launches && !tested->in_several_launches) {
        audit_fail(audit, AUDIT_SPLITS_TESTED, "no case is large enough to take several launches");
    }
    if (swept->in_several_passes && !tested->in_several_passes) {
        audit_fail(audit, AUDIT_SPLITS_TESTED, "no case has a cache that is packed in several passes");
    }
}

int main(int argc, char **argv) {
    struct audit audit = {.plant = parse_arguments(argc, argv)};
    struct usage swept = {0};
    struct usage small = {0};
    struct usage tested = {0};
    sweep_shapes(&audit, &swept, audit.plant == AUDIT_CHECK_COUNT);
    /* These faults are a row that the planner never picks, and cases that went missing. */
    if (audit.plant == AUDIT_ROWS_REACHED) {
        memset(swept.attention_rows[0], 0, sizeof swept.attention_rows[0]);
    }
    sweep_suite(&audit, &small, audit.plant == AUDIT_ROWS_TESTED ? PERF : SMALL);
    sweep_suite(&audit, &tested, audit.plant == AUDIT_SPLITS_TESTED ? SMALL : SMALL | LARGE);
    judge_rows(&audit, &swept, &small);
    judge_splits(&audit, &swept, &tested);
    printf("%" PRId64 " matmul and %" PRId64 " attention shapes; attention takes at most %.1f MiB of scratch\n",
           swept.matmul_plans, swept.plans, (double)swept.largest_attention_scratch / (double)MIB);
    bool passed = true;
    for (int check = 0; check < AUDIT_CHECK_COUNT; check++) {
        printf("%s %s\n", audit.failures[check] ? "FAIL" : "ok", audit_names[check]);
        passed &= !audit.failures[check];
    }
    return passed ? 0 : 1;
}
