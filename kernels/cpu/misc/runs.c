#include "kernels/cpu/misc/runs.h"

enum { TILE_ELEMENTS = 2048, GRAIN_ELEMENTS = 8192, RUN_OVERHEAD = 16 /* in elements */ };

struct job {
    ls_run *run;
    const void *args;
    const int64_t *ne;
    int64_t width, height, across, down;
};

static int tile_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct job *job = opaque;
    for (int64_t number = first; number < end; number++) {
        struct ls_index at = {{0, 0, 0, number}};
        at.i[0] = ls_peel(&at.i[3], job->across) * job->width;
        at.i[1] = ls_peel(&at.i[3], job->down) * job->height;
        at.i[2] = ls_peel(&at.i[3], job->ne[2]);
        const int64_t count = ls_min(job->ne[0] - at.i[0], job->width);
        for (const int64_t last = ls_min(at.i[1] + job->height, job->ne[1]); at.i[1] < last; at.i[1]++) {
            if (!job->run(job->args, at, count)) {
                ls_report_bad_index(how);
            }
        }
    }
    return 0;
}

int ls_for_runs(ls_run *run, const void *args, const struct ls_launch_config *how, const struct ls_view *view,
                int64_t width) {
    if (view->ne[0] * ls_rows(view) == 0) {
        return 0;
    }
    struct job job = {.run = run, .args = args, .ne = view->ne, .width = ls_min(width, view->ne[0])};
    job.height = job.width < LONGEST_RUN ? ls_min(TILE_ELEMENTS / job.width, view->ne[1]) : 1;
    job.across = ls_ceil_div(view->ne[0], job.width);
    job.down = ls_ceil_div(view->ne[1], job.height);
    return ls_pool_run(tile_task, &job, how, job.across * job.down * view->ne[2] * view->ne[3],
                       GRAIN_ELEMENTS / ((job.width + RUN_OVERHEAD) * job.height));
}
