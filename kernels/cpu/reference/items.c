/* The plain kernels that are one shared function applied to each item. */
#include "kernels/cpu/items.h"
#include "kernels/cpu/reference/reference.h"

LS_ITEM_KERNEL(ls_reference_binary, binary)
LS_ITEM_KERNEL(ls_reference_unary, unary)
LS_ITEM_KERNEL(ls_reference_copy, copy)
LS_ITEM_KERNEL(ls_reference_place, place)
LS_ITEM_KERNEL(ls_reference_add_rows, add_rows)
LS_ITEM_KERNEL(ls_reference_convolve, convolve)
LS_ITEM_KERNEL(ls_reference_indexer, indexer)
LS_ITEM_KERNEL(ls_reference_rope, rope)
LS_ITEM_KERNEL(ls_reference_moe_combine, moe_combine)

static int hadamard_task(const void *args, const struct ls_launch_config *how, int64_t first, int64_t end) {
    float x[LS_HADAMARD_MAX_SIZE] = {0};
    for (int64_t item = first; item < end; item++) {
        const struct ls_head head = ls_head_at(args, item);
        if (!ls_hadamard_head(args, &head, x, 0, 1)) {
            ls_report_bad_index(how);
        }
    }
    return 0;
}

int ls_reference_hadamard(const struct ls_rope_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(hadamard_task, args, how, ls_rope_items(args), LS_ITEM_GRAIN / 128);
}
