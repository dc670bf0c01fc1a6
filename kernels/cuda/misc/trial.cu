/* The self-check's kernel for mma.sync. It calls the same wrapper as the other kernels. */
#include "kernels/cuda/misc/trial.cuh"

static __global__ void mma_trial_kernel(kernel_context ctx, ls_trial *trial) {
    pdl_wait(ctx);
    trial_share mine(*trial);
#pragma unroll
    for (int group = 0; group < LS_TRIAL_COLUMNS / 8; group++) {
        const uint16_t *column = trial->columns[group * 8 + lane_index() / 4];
        const uint32_t b[2] = {pair_of_lane(column, 0), pair_of_lane(column, 1)};
        mma(mine.sums + group * 4, mine.a, b[0], b[1]);
    }
    mine.store();
}

int ls_cuda_trial(ls_instruction instruction, ls_trial *trial, const ls_launch_config *how) {
    if (instruction == LS_MMA) {
        return launch<mma_trial_kernel>(how, {1, TRIAL_THREADS}, trial);
    }
#ifdef LS_WITH_HOPPER
    return launch_wgmma_trial(trial, how);
#else
    return cudaErrorInvalidValue;
#endif
}
