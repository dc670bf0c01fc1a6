/* sort. The order and the method are in kernels/numerics/sort.h.
 * Split   a block for each tile, with a thread for each pair of keys; then a thread for each key that is merged.
 *         A row of up to 2,048 elements takes one launch and no scratch. */
#include "kernels/cuda/common/lanes.cuh"

constexpr int MERGE_THREADS = 128;

static __global__ void __launch_bounds__(LS_SORT_TILE / 2)
    tile_kernel(kernel_context ctx, const __grid_constant__ ls_sort_args args,
                const __grid_constant__ ls_sort_pass pass) {
    extern __shared__ uint64_t keys[];
    pdl_trigger();
    const int64_t tiles = ls_sort_tiles(&args, &pass);
    pdl_wait(ctx);
    for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        ls_sort_tile(&args, &pass, tile, keys, block_team());
    }
}

static __global__ void __launch_bounds__(MERGE_THREADS)
    merge_kernel(kernel_context ctx, const __grid_constant__ ls_sort_args args,
                 const __grid_constant__ ls_sort_pass pass) {
    pdl_trigger();
    const int64_t items = ls_merge_items(&args, &pass);
    pdl_wait(ctx);
    for (int64_t item = blockIdx.x * MERGE_THREADS + threadIdx.x; item < items; item += gridDim.x * MERGE_THREADS) {
        ls_merge_item(&args, &pass, item);
    }
}

static int launch_pass(const ls_sort_args *args, const ls_sort_pass &pass, const ls_launch_config *how) {
    if (pass.from) {
        return launch<merge_kernel>(how, {blocks_for(ls_merge_items(args, &pass), MERGE_THREADS), MERGE_THREADS}, *args,
                                    pass);
    }
    const grid_shape shape = {blocks_for(ls_sort_tiles(args, &pass), 1), static_cast<int>(ls_max(pass.width / 2, WARP)),
                              static_cast<int>(pass.width * sizeof(uint64_t))};
    return launch<tile_kernel>(how, shape, *args, pass);
}

int ls_cuda_sort(const ls_sort_args *args, const ls_launch_config *how) {
    ls_launch_config next = *how;
    int code = 0;
    for (ls_sort_pass pass = {}; !code && ls_sort_advance(args, how->scratch, &pass);
         next = config_for_next_kernel(how)) {
        code = launch_pass(args, pass, &next);
    }
    return code;
}
