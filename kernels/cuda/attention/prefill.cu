/* The entry point of prefill attention, and its kernels with mma.sync. */
#include "kernels/cuda/attention/prefill.cuh"
#include "kernels/cuda/attention/prefill_mma.cuh"

/* Goes through the KV heads in passes, each of which packs as many caches as scratch has room for. */
int launch_prefill_attention(const ls_attention_args &all, const ls_launch_config *how) {
    attention_launcher *launch_tiles = launch_prefill_tiles<prefill_mma>;
#ifdef LS_WITH_HOPPER
    launch_tiles = ls_table_has_wgmma(all.table) ? launch_prefill_tiles_sm90 : launch_tiles;
#endif
    const ls_launch_config next = config_for_next_kernel(how);
    const int heads = static_cast<int>(all.k.ne[2] * all.k.ne[3]);
    for (ls_attention_args args = all; args.first_head < heads; args.first_head += args.heads, how = &next) {
        args.heads = static_cast<int>(ls_min(args.heads, heads - args.first_head));
        if (const int code = launch_attention_packing(args, how)) {
            return code;
        }
        if (const int code = launch_attention_tiles(args, &next, ROWS, launch_tiles)) {
            return code;
        }
    }
    return 0;
}
