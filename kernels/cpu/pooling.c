/* pooling: a window is one task's, which takes its lanes in turn. */
#include "kernels/cpu/runtime.h"

enum { GRAIN_ELEMENTS = 8192 };

static int pooling_task(const void *args, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const int count = ls_pooling_lanes(args);
    float lanes[LS_POOLING_LANES] = {0};
    for (int64_t number = first; number < end; number++) {
        const struct ls_pooling_window window = ls_pooling_window_at(args, number);
        for (int lane = 0; lane < count; lane++) {
            lanes[lane] = ls_pooling_lane(args, &window, lane, count);
        }
        for (int distance = 1; distance < count; distance *= 2) {
            for (int lane = 0; lane < count; lane += 2 * distance) {
                lanes[lane] = ls_pooling_join(args, lanes[lane], lanes[lane + distance]);
            }
        }
        ls_pooling_finish(args, &window, lanes[0]);
    }
    return 0;
}

int LS_VARIANT(pooling)(const struct ls_pooling_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(pooling_task, args, how, ls_pooling_windows(args), GRAIN_ELEMENTS / ls_pooling_area(args));
}
