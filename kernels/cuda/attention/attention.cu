/* attention on a GPU: the order of its launches. */
#include "kernels/cuda/attention/attention.cuh"

/* One pass after another, each with its heads. A tall tile's begins by packing their caches. */
static int launch_all(const ls_attention_args &whole, const ls_launch *how, int rows, attention_launcher *launch_tiles,
                      attention_packer *launch_packing) {
    const int heads = static_cast<int>(whole.k.ne[2] * whole.k.ne[3]);
    const ls_launch next = follow_up(how);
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

int ls_cuda_attention(const ls_attention_args *args, const ls_launch *how) {
#define LAUNCH(rows, values, keys)                                                                                     \
    case LS_ATTENTION_TILE_##rows##_##values:                                                                          \
        return launch_all(*args, how, rows, launch_attention_tiles<rows, values, keys>, nullptr);
#define LAUNCH_PORTABLE(rows, values, size)                                                                            \
    case LS_PORTABLE_ATTENTION_##rows##_##values:                                                                      \
        return launch_all(*args, how, rows, launch_portable_attention, nullptr);
    switch (args->tile) {
#ifdef LS_WITH_HOPPER
    case LS_TALL_ATTENTION:
        return launch_all(*args, how, LS_TALL_ROWS, launch_tall_attention, launch_attention_packing);
        LS_ATTENTION_TILES(LAUNCH)
#endif
        LS_PORTABLE_ATTENTION_TILES(LAUNCH_PORTABLE)
    default: return cudaErrorInvalidValue;
    }
}
