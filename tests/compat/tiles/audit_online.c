/* Only a target that permits it gets the online softmax, and then in a plan that could be launched. */
#include "tests/compat/tiles/audit.h"

#include <limits.h>

static bool can_launch(int table, const struct ls_attention_args *args, int64_t scratch) {
    const struct ls_online_layout layout = ls_online_layout_for(args);
    const int64_t turns = ls_ceil_div(ls_ceil_div(args->k.ne[1], args->online.keys), args->splits);
    const int64_t sums = args->splits * ls_rows(&args->q) * ls_online_split_floats(args) * (int64_t)sizeof(float);
    return args->online.uses_wgmma <= ls_table_has_wgmma(table) && layout.bytes <= ls_table_shared(table) &&
           layout.ahead >= 1 && args->stages <= LS_MOST_ONLINE_STAGES && turns <= LS_MOST_ONLINE_TURNS &&
           ls_attention_tiles(args, ls_online_rows(args)) * args->splits <= INT_MAX &&
           (args->splits == 1 || sums <= scratch) && scratch <= LS_SPLIT_SCRATCH;
}

void audit_online(struct audit *audit, struct ls_target target, struct ls_attention_args args) {
    int64_t scratch = 0;
    target.may_vary = audit->plant == AUDIT_INVARIANT;
    if (ls_tile_online_attention(&target, &args, &scratch) || args.online.warps) {
        audit_fail(audit, AUDIT_INVARIANT, "a batch-invariant target got the online softmax");
        return;
    }
    target.may_vary = true;
    if (!ls_tile_online_attention(&target, &args, &scratch)) {
        return;
    }
    args.stages += audit->plant == AUDIT_ONLINE;
    if (!can_launch(target.table, &args, scratch)) {
        audit_fail(audit, AUDIT_ONLINE, "%d rows over %d keys of %d on %d SMs: %d splits, %d stages",
                   ls_attention_rows(&args), (int)args.k.ne[1], (int)args.k.ne[0], target.sm_count, args.splits,
                   args.stages);
    }
}
