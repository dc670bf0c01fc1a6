/* Defines a kernel that applies one shared function to each item. */
#ifndef LS_CPU_ITEMS_H
#define LS_CPU_ITEMS_H

#include "kernels/cpu/runtime.h"

#define LS_ITEM_KERNEL(function, name)                                                                                 \
    static int name##_item_task(const void *args, const struct ls_launch_config *how, int64_t first, int64_t end) {    \
        for (int64_t item = first; item < end; item++) {                                                               \
            if (!ls_##name##_item(args, item)) {                                                                       \
                ls_report_bad_index(how);                                                                              \
            }                                                                                                          \
        }                                                                                                              \
        return 0;                                                                                                      \
    }                                                                                                                  \
    int function(const struct ls_##name##_args *args, const struct ls_launch_config *how) {                            \
        return ls_pool_run(name##_item_task, args, how, ls_##name##_items(args), LS_ITEM_GRAIN);                       \
    }

enum { LS_ITEM_GRAIN = 2048 };

#endif
