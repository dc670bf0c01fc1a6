/* recurrence: a tile is one task's, which takes its rows and their lanes in turn. */
#include "kernels/cpu/reference/reference.h"
#include "kernels/cpu/rows.h"

enum { GRAIN_ELEMENTS = 32768, MOST_SLOTS = LS_STATE_MAX_LENGTH / LS_STATE_LANES };

static void walk_token(const struct ls_recurrence_args *args, struct ls_state_form form, struct ls_state_tile tile,
                       const float *staged, int64_t token, struct ls_state_lane *lanes) {
    float sums[LS_STATE_LANES];
    for (int lane = 0; lane < LS_STATE_LANES; lane++) {
        sums[lane] = ls_state_recalls(form) ? ls_lane_recall(form, staged, &lanes[lane]) : 0.0F;
    }
    const float recalled = ls_sum_in_pairs(sums, LS_STATE_LANES);
    for (int lane = 0; lane < LS_STATE_LANES; lane++) {
        sums[lane] = ls_lane_update(form, staged, &lanes[lane], recalled);
        ls_lane_save(args, form, tile, &lanes[lane], token + 1);
    }
    ls_state_output(args, tile, lanes->row, token, ls_sum_in_pairs(sums, LS_STATE_LANES));
}

static int tile_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_recurrence_args *args = opaque;
    const struct ls_state_form form = {args->recurrence, ls_state_slots(args->state.ne[0])};
    float stage[LS_STATE_CHUNK * LS_STAGED_FLOATS(LS_STATE_VECTORS, MOST_SLOTS)];
    struct ls_state_lane lanes[LS_STATE_ROWS][LS_STATE_LANES];
    for (int64_t number = first; number < end; number++) {
        const struct ls_state_tile tile = ls_state_tile_at(args, number);
        for (int i = 0; i < LS_STATE_ROWS * LS_STATE_LANES; i++) {
            struct ls_state_lane *own = &lanes[i / LS_STATE_LANES][i % LS_STATE_LANES];
            own->row = i / LS_STATE_LANES;
            own->lane = i % LS_STATE_LANES;
            if (!ls_lane_load(args, form, tile, own)) {
                ls_report_bad_index(how);
            }
            ls_lane_save(args, form, tile, own, 0);
        }
        for (int64_t token = 0; token < args->tokens; token++) {
            if (token % LS_STATE_CHUNK == 0) {
                ls_stage_chunk(args, form, tile, token, (int)ls_min(args->tokens - token, LS_STATE_CHUNK), stage,
                               (struct ls_team){0, 1});
            }
            for (int row = 0; row < LS_STATE_ROWS; row++) {
                walk_token(args, form, tile, stage + token % LS_STATE_CHUNK * ls_staged_floats(form), token,
                           lanes[row]);
            }
        }
    }
    return 0;
}

int ls_reference_recurrence(const struct ls_recurrence_args *args, const struct ls_launch_config *how) {
    const int64_t elements = LS_STATE_ROWS * args->state.ne[0] * (args->tokens + 1);
    return ls_pool_run(tile_task, args, how, ls_state_tiles(args), GRAIN_ELEMENTS / elements);
}
