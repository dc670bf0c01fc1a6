/* recurrence. The arithmetic is in kernels/numerics/recurrence.h.
 * Split   a block for each tile and a thread for each lane. The state stays in registers through all tokens.
 * Bound   by memory for one token: the state is read once and written once. For many, by the loads from the stage. */
#include "kernels/cuda/common/lanes.cuh"

constexpr int THREADS = LS_STATE_ROWS * LS_STATE_LANES;

template <int RECURRENCE, int VECTORS, int SLOTS>
static __global__ void __launch_bounds__(THREADS)
    recurrence_kernel(kernel_context ctx, const __grid_constant__ ls_recurrence_args args) {
    constexpr int STAGED = LS_STAGED_FLOATS(VECTORS, SLOTS);
    static_assert(SLOTS % LS_STATE_RUN == 0 && STAGED % LS_STATE_RUN == 0, "runs are aligned");
    __shared__ alignas(LS_STATE_RUN * sizeof(float)) float stage[LS_STATE_CHUNK * STAGED];
    pdl_trigger();
    const ls_state_form form = {RECURRENCE, SLOTS};
    const ls_team team = {static_cast<int>(threadIdx.x), THREADS};
    const ls_state_tile tile = ls_state_tile_at(&args, blockIdx.x);
    ls_state_lane own;
    own.row = threadIdx.x / LS_STATE_LANES;
    own.lane = threadIdx.x % LS_STATE_LANES;
    pdl_wait(ctx);
    if (!ls_lane_load(&args, form, tile, &own)) {
        ctx.trace->bad_index = ctx.tag;
    }
#pragma unroll 1
    for (int64_t token = 0;; token++) {
        ls_lane_save(&args, form, tile, &own, token);
        if (token == args.tokens) {
            break;
        }
        const int in_chunk = static_cast<unsigned>(token) % LS_STATE_CHUNK;
        if (in_chunk == 0) {
            const int count = static_cast<int>(ls_min(args.tokens - token, LS_STATE_CHUNK));
            ls_stage_chunk(&args, form, tile, token, count, stage, team);
        }
        const float *staged = stage + in_chunk * STAGED;
        const float recalled =
            ls_state_recalls(form) ? add_lanes<LS_STATE_LANES>(ls_lane_recall(form, staged, &own)) : 0.0F;
        const float sum = add_lanes<LS_STATE_LANES>(ls_lane_update(form, staged, &own, recalled));
        if (own.lane == 0) {
            ls_state_output(&args, tile, own.row, token, sum);
        }
    }
}

template <int RECURRENCE, int VECTORS>
static int launch_recurrence(const ls_recurrence_args *args, const ls_launch_config *how) {
    const grid_shape shape = {ls_state_tiles(args), THREADS};
    switch (ls_state_slots(args->state.ne[0])) {
    case 4: return launch<recurrence_kernel<RECURRENCE, VECTORS, 4>>(how, shape, *args);
    case 8: return launch<recurrence_kernel<RECURRENCE, VECTORS, 8>>(how, shape, *args);
    case 16: return launch<recurrence_kernel<RECURRENCE, VECTORS, 16>>(how, shape, *args);
    default: return launch<recurrence_kernel<RECURRENCE, VECTORS, 32>>(how, shape, *args);
    }
}

int ls_cuda_recurrence(const ls_recurrence_args *args, const ls_launch_config *how) {
#define LAUNCH(name, vectors)                                                                                          \
    case LS_##name: return launch_recurrence<LS_##name, vectors>(args, how);
    switch (args->recurrence) {
        LS_RECURRENCES(LAUNCH)
    default: return cudaErrorInvalidValue;
    }
}
