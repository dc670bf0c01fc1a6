/* The entry point of attention on a GPU. It launches the kernels of the planned tile in order. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/config/decode_tiles.h"

int launch_attention_tiles(const ls_attention_args &args, const ls_launch_config *how, int rows,
                           attention_launcher *launch_tiles) {
    const ls_launch_config next = config_for_next_kernel(how);
    const int tiles = static_cast<int>(ls_attention_tiles(&args, rows));
    for (int first = 0; first < tiles; first += args.tiles_per_launch, how = &next) {
        const int count = static_cast<int>(ls_min(tiles - first, args.tiles_per_launch));
        if (const int code = launch_tiles(args, how, first, count)) {
            return code;
        }
        const bool merges = args.splits > 1 && !args.splits_in_cluster;
        if (const int code = merges ? launch_attention_merge(args, &next, rows, first, count) : 0) {
            return code;
        }
    }
    return 0;
}

int ls_cuda_attention(const ls_attention_args *args, const ls_launch_config *how) {
    if (args->online.warps) {
        return launch_online_attention(*args, how);
    }
#define LAUNCH_WGMMA(rows, values, keys, warps)                                                                        \
    case LS_WGMMA_DECODE_##rows##_##values##_##keys##_##warps:                                                         \
        return launch_attention_tiles(*args, how, rows, launch_decode_tiles<rows, values, keys, warps, true>);
#define LAUNCH(rows, values, keys, warps)                                                                              \
    case LS_DECODE_##rows##_##values##_##keys##_##warps:                                                               \
        return launch_attention_tiles(*args, how, rows, launch_decode_tiles<rows, values, keys, warps, false>);
    switch (args->tile) {
#ifdef LS_WITH_HOPPER
        LS_WGMMA_DECODE_TILES(LAUNCH_WGMMA)
#endif
        LS_DECODE_TILES(LAUNCH)
    case LS_PREFILL_ATTENTION: return launch_prefill_attention(*args, how);
    default: return cudaErrorInvalidValue;
    }
}
