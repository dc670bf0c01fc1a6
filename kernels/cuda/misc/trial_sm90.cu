/* A trial through the wgmma that the kernels call. */
#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/misc/trial.cuh"

static_assert(TRIAL_THREADS == WARPGROUP, "a trial is one product");

template <bool BF16> static __global__ void wgmma_trial_kernel(ticket job, ls_trial *trial) {
    __shared__ __align__(16) char unaligned[PANEL_ALIGNMENT + LS_TRIAL_COLUMNS * PANEL_ROW];
    char *panel = align_to_panel(unaligned);
    await_earlier_kernels(job);
    trial_share mine(*trial);
    const int column = static_cast<int>(threadIdx.x) / 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        reinterpret_cast<uint32_t *>(panel + panel_offset(0, column, half))[lane_index() % 4] =
            slots_of_lane(trial->columns[column], half);
    }
    publish_to_tensor_cores();
    __syncthreads();
    pin(mine.a);
    pin(mine.sums);
    begin_products();
    wgmma<BF16>(mine.sums, mine.a, panel_descriptor(shared_address(panel)), 1);
    commit_products();
    await_products<0>();
    pin(mine.sums);
    mine.store();
}

int launch_wgmma_trial(bool bf16, ls_trial *trial, const ls_launch *how) {
    return bf16 ? launch<wgmma_trial_kernel<true>>(how, {1, TRIAL_THREADS}, trial)
                : launch<wgmma_trial_kernel<false>>(how, {1, TRIAL_THREADS}, trial);
}
