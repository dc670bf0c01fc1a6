/* The self-check's kernel for wgmma. It calls the same wrapper as the other kernels. */
#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/misc/trial.cuh"

static_assert(TRIAL_THREADS == WARPGROUP, "a trial is one product");

static __global__ void wgmma_trial_kernel(kernel_context ctx, ls_trial *trial) {
    __shared__ __align__(16) char unaligned[SMEM_TILE_ALIGNMENT + LS_TRIAL_COLUMNS * SMEM_TILE_ROW];
    char *smem_tile = align_to_smem_tile(unaligned);
    pdl_wait(ctx);
    trial_share mine(*trial);
    const int column = static_cast<int>(threadIdx.x) / 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        reinterpret_cast<uint32_t *>(smem_tile + smem_tile_offset(0, column, half))[lane_index() % 4] =
            pair_of_lane(trial->columns[column], half);
    }
    fence_async_proxy();
    __syncthreads();
    fence_operand(mine.a);
    fence_operand(mine.sums);
    wgmma_fence();
    wgmma<LS_TRIAL_COLUMNS>(mine.sums, mine.a, smem_tile_descriptor(shared_address(smem_tile)));
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(mine.sums);
    mine.store();
}

int launch_wgmma_trial(ls_trial *trial, const ls_launch_config *how) {
    return launch<wgmma_trial_kernel>(how, {1, TRIAL_THREADS}, trial);
}
