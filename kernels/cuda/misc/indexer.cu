/* top_k_mask and top_cells. The arithmetic is in kernels/numerics/indexer.h and top_cells.h.
 * Split   a block for each row of a mask, and a warp for each row whose last place may be tied. */
#include "kernels/cuda/common/lanes.cuh"

constexpr int MASK_THREADS = 512;

static __global__ void __launch_bounds__(MASK_THREADS)
    mask_kernel(kernel_context ctx, const __grid_constant__ ls_top_k_mask_args args) {
    pdl_trigger();
    pdl_wait(ctx);
    for (int64_t row = blockIdx.x; row < ls_rows(&args.dst); row += gridDim.x) {
        ls_top_k_mask_row(&args, row, block_team());
    }
}

int ls_cuda_top_k_mask(const ls_top_k_mask_args *args, const ls_launch_config *how) {
    return launch<mask_kernel>(how, {blocks_for(ls_rows(&args->dst), 1), MASK_THREADS}, *args);
}

static __global__ void __launch_bounds__(WARP)
    tie_kernel(kernel_context ctx, const __grid_constant__ ls_top_cells_args args,
               const __grid_constant__ ls_view sorted) {
    pdl_trigger();
    pdl_wait(ctx);
    for (int64_t row = blockIdx.x; row < ls_rows(&sorted); row += gridDim.x) {
        ls_settle_tie(&args, &sorted, row, {lane_index(), WARP});
    }
}

int ls_cuda_top_cells(const ls_top_cells_args *args, const ls_launch_config *how) {
    const ls_sort_args sort = ls_top_cells_sort(args, how->scratch);
    const ls_copy_args copy = ls_top_cells_copy(args, how->scratch);
    const ls_launch_config next = config_for_next_kernel(how);
    if (const int code = ls_cuda_sort(&sort, how)) {
        return code;
    }
    if (const int code = launch<tie_kernel>(&next, {blocks_for(ls_rows(&sort.dst), 1), WARP}, *args, sort.dst)) {
        return code;
    }
    return ls_cuda_copy(&copy, &next);
}
