/* The kernels that are one shared function applied to each item, and the table of this build's kernels. */
#include "kernels/cpu/runtime.h"

enum { GRAIN = 2048 };

#define ITEM_KERNEL(name)                                                                                              \
    static int name##_task(const void *args, const struct ls_launch_config *how, int64_t first, int64_t end) {         \
        for (int64_t item = first; item < end; item++) {                                                               \
            if (!ls_##name##_item(args, item)) {                                                                       \
                ls_report_bad_index(how);                                                                              \
            }                                                                                                          \
        }                                                                                                              \
        return 0;                                                                                                      \
    }                                                                                                                  \
    int LS_VARIANT(name)(const struct ls_##name##_args *args, const struct ls_launch_config *how) {                    \
        return ls_pool_run(name##_task, args, how, ls_##name##_items(args), GRAIN);                                    \
    }

LS_ITEM_KERNELS(ITEM_KERNEL)
ITEM_KERNEL(rope)
ITEM_KERNEL(moe_combine)

int LS_VARIANT(late_moe_combine)(const struct ls_moe_combine_args *args, const struct ls_launch_config *how) {
    struct ls_moe_combine_args combine = *args;
    const struct ls_place_args copy = ls_set_aside(&combine.weights, how->scratch);
    const int code = LS_VARIANT(place)(&copy, how);
    if (code) {
        return code;
    }
    return LS_VARIANT(moe_combine)(&combine, how);
}

int LS_VARIANT(patch)(const struct ls_patch_args *args, const struct ls_launch_config *how) {
    const int code = args->whole.dst.data != args->whole.src.data ? LS_VARIANT(copy)(&args->whole, how) : 0;
    if (code) {
        return code;
    }
    return args->adds ? LS_VARIANT(binary)(&args->window.add, how) : LS_VARIANT(copy)(&args->window.set, how);
}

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

int LS_VARIANT(hadamard)(const struct ls_rope_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(hadamard_task, args, how, ls_rope_items(args), GRAIN / 128);
}

#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)
#define ROW(name, args) LS_VARIANT(name),
const struct ls_simd LS_VARIANT(kernels) = {QUOTE(LS_SIMD), LS_KERNELS(ROW)};
