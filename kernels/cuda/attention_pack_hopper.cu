/* attention's first kernel for a tall tile: the cache as the tensor cores take it, once for all tiles of rows.
 * Split   a block takes the keys, or the values, of one tile of one KV head.
 * Gives   f16 panels of keys, strips of the values' bytes, and the notes that go with those.
 * Bound   by memory. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/attention_values.cuh"

constexpr int KEYS = LS_TALL_KEYS;

template <typename Visitor> DEVICE void for_each_unit(int bytes, Visitor visit) {
    for (int at = static_cast<int>(threadIdx.x); at < bytes / UNIT; at += WARPGROUP) {
        visit(at);
    }
}

DEVICE void write_out(char *to, const void *from, int bytes) {
    for_each_unit(bytes, [&](int at) { reinterpret_cast<uint4 *>(to)[at] = static_cast<const uint4 *>(from)[at]; });
}

static __global__ void __launch_bounds__(WARPGROUP)
    pack_kernel(ticket job, const __grid_constant__ ls_attention_args args,
                const __grid_constant__ ls_tall_layout layout) {
    extern __shared__ __align__(16) char panels[];
    __shared__ __align__(16) tile_notes<KEYS> notes;
    admit_next_kernel();
    const bool takes_values = blockIdx.x % 2;
    const ls_view &cache = takes_values ? args.v : args.k;
    /* Heads vary fastest, as they do in the host's cache. */
    const int head = static_cast<int>(blockIdx.x / 2) % args.heads;
    const int tile = static_cast<int>(blockIdx.x / 2) / args.heads;
    const cache_reader<KEYS> reader(cache, ls_query_tile_at(&args, 1, head), ls_staging_pitch(&cache));
    const int bytes = takes_values ? layout.value_bytes : layout.key_bytes;
    char *packed = job.scratch + args.packed_at + head * layout.head_bytes + tile * layout.tile_bytes;
    if (reader.size * 2 % PANEL_ROW) {
        for_each_unit(bytes, [](int at) { reinterpret_cast<uint4 *>(panels)[at] = {}; });
    }
    await_earlier_kernels(job);
    if (reader.staging_pitch) {
        reader.stage(tile, shared_address(panels) + bytes);
        await_all_copies();
    }
    __syncthreads();
    reader.load(tile, panels + bytes, panels);
    await_all_copies();
    __syncthreads();
    if (takes_values) {
        const int first_key = warp_index() * 16;
        measure_values(panels, units_of(reader.size), notes);
        __syncwarp();
#pragma unroll 1
        for (int at = first_key * PANEL_ROW; at < bytes; at += KEYS * PANEL_ROW) {
            split_into_strip(panels + at, notes.value_factors + first_key);
        }
        __syncthreads();
        write_out(packed + layout.key_bytes, static_cast<key_notes<KEYS> *>(&notes), sizeof(key_notes<KEYS>));
    }
    write_out(packed + (takes_values ? layout.tile_bytes - bytes : 0), panels, bytes);
}

/* A decoder reads a word past the staged cells. */
static int shared_bytes_for(const ls_view &cache) {
    return ls_panels_bytes(&cache, KEYS) + KEYS * ls_staging_pitch(&cache) + UNIT;
}

int launch_attention_packing(const ls_attention_args &args, const ls_launch *how) {
    const grid_shape shape = {2 * args.heads * ls_ceil_div(args.k.ne[1], KEYS), WARPGROUP,
                              max(shared_bytes_for(args.k), shared_bytes_for(args.v))};
    return launch<pack_kernel>(how, shape, args, ls_tall_layout_for(&args));
}
