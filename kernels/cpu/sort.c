/* sort, in the passes that a GPU makes, so that testing the one tests the other. */
#include "kernels/cpu/runtime.h"

enum { GRAIN_KEYS = 2048 };

struct sorting {
    const struct ls_sort_args *args;
    struct ls_sort_pass pass;
};

static int pass_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct sorting *job = opaque;
    uint64_t keys[LS_SORT_TILE] = {0};
    for (int64_t item = first; item < end; item++) {
        if (job->pass.from) {
            ls_merge_item(job->args, &job->pass, item);
        } else {
            ls_sort_tile(job->args, &job->pass, item, keys, (struct ls_team){0, 1});
        }
    }
    return 0;
}

int LS_VARIANT(sort)(const struct ls_sort_args *args, const struct ls_launch_config *how) {
    struct sorting job = {.args = args};
    int code = 0;
    while (!code && ls_sort_advance(args, how->scratch, &job.pass)) {
        code = job.pass.from
                   ? ls_pool_run(pass_task, &job, how, ls_merge_items(args, &job.pass), GRAIN_KEYS)
                   : ls_pool_run(pass_task, &job, how, ls_sort_tiles(args, &job.pass), GRAIN_KEYS / job.pass.width);
    }
    return code;
}
