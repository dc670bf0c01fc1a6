/* The entry point of attention on a GPU. It launches the kernels of the planned tile in order. */
#include "kernels/cuda/attention/attention.cuh"

/* Goes through the KV heads in passes. In prefill, each pass begins by packing the caches of its heads. */
static int launch_all(const ls_attention_args &whole, const ls_launch_config *how, int rows,
                      attention_launcher *launch_tiles, attention_packer *launch_packing) {
    const int heads = static_cast<int>(whole.k.ne[2] * whole.k.ne[3]);
    const ls_launch_config next = config_for_next_kernel(how);
    int code = 0;
    for (ls_attention_args args = whole; args.first_head < heads && !code; args.first_head += args.heads) {
        args.heads = static_cast<int>(ls_min(args.heads, heads - args.first_head));
        if (launch_packing) {
            code = launch_packing(args, how);
            how = &next;
        }
        const int tiles = static_cast<int>(ls_attention_tiles(&args, rows));
        for (int first = 0; first < tiles && !code; first += args.tiles_per_launch, how = &next) {
            const int count = static_cast<int>(ls_min(tiles - first, args.tiles_per_launch));
            code = launch_tiles(args, how, first, count);
            if (!code && args.splits > 1) {
                code = launch_attention_merge(args, &next, rows, first, count);
            }
        }
    }
    return code;
}

int ls_cuda_attention(const ls_attention_args *args, const ls_launch_config *how) {
#define LAUNCH(rows, values, keys)                                                                                     \
    case LS_DECODE_TILE_##rows##_##values:                                                                             \
        return launch_all(*args, how, rows, launch_decode_attention<rows, values, keys>, nullptr);
#define LAUNCH_SM80(rows, values, size)                                                                                \
    case LS_SM80_ATTENTION_##rows##_##values: return launch_all(*args, how, rows, launch_sm80_attention, nullptr);
    switch (args->tile) {
#ifdef LS_WITH_HOPPER
    case LS_PREFILL_ATTENTION:
        return launch_all(*args, how, LS_PREFILL_ROWS, launch_prefill_attention, launch_attention_packing);
        LS_DECODE_TILES(LAUNCH)
#endif
        LS_SM80_ATTENTION_TILES(LAUNCH_SM80)
    default: return cudaErrorInvalidValue;
    }
}
