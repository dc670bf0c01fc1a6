/* The first kernel of prefill attention. It packs the KV cache as the tensor cores take it, once for all query rows.
 * Split   a block takes the values, or the keys, of one tile of one KV head. The first blocks make the block mask
 *         instead, with a warp for each tile of keys and band of rows.
 * Gives   the keys' integers as f16 smem tiles, the values as strips of bytes, and the prefill_notes.
 * Bound   by memory. */
#include "kernels/cuda/attention/prefill_packed.cuh"
#include "kernels/cuda/attention/sm90/producer_reader.cuh"
#include "kernels/cuda/attention/values.cuh"

constexpr int KEYS = LS_PREFILL_KEYS;
constexpr int WARPS = WARPGROUP / WARP;

template <typename Visitor> DEVICE void for_each_vec16(int bytes, Visitor visit) {
    for (int at = static_cast<int>(threadIdx.x); at < bytes / VEC16; at += WARPGROUP) {
        visit(at);
    }
}

DEVICE void write_out(char *to, const void *from, int bytes) {
    for_each_vec16(bytes, [&](int at) { reinterpret_cast<uint4 *>(to)[at] = static_cast<const uint4 *>(from)[at]; });
}

/* Scans a whole tile of a mask that all heads share, for the tokens from `first` to `last`. */
DEVICE block_mask scan_token_masks(const ls_view &mask, int stream, int first, int last, int tile) {
    constexpr int VEC16S = KEYS / VEC16_ELEMENTS;
    constexpr int BATCH = 4;
    const char *vec16s =
        ls_row_at(&mask, 0, 0, ls_wrap(stream, mask.ne[3])) + (tile * VEC16S + lane_index() % VEC16S) * VEC16;
    uint32_t seen = 0;
    uint32_t set = 0;
#pragma unroll 1
    for (int token = first + lane_index() / VEC16S; token <= last; token += BATCH * WARP / VEC16S) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const uint4 m =
                *reinterpret_cast<const uint4 *>(vec16s + min(token + i * WARP / VEC16S, last) * mask.nb[1]);
            scan_mask_vec16(m, seen, set);
        }
    }
    return !__any_sync(ALL_LANES, seen) ? TILE_HIDDEN : __any_sync(ALL_LANES, set) ? TILE_UNEVEN : TILE_EVEN;
}

/* Writes one entry of the block mask. It is always right to call a tile uneven, so the kinds of mask that llama.cpp
 * never makes are not scanned. */
DEVICE void scan_mask(const kernel_context &ctx, const ls_attention_args &args, const ls_prefill_layout &layout,
                      int number) {
    const ls_view &mask = args.mask;
    const int tile = number % layout.tiles;
    const int band = number / layout.tiles % layout.bands;
    const int stream = args.first_head / static_cast<int>(args.k.ne[2]) + number / layout.tiles / layout.bands;
    const int first = band * layout.band_rows / ls_attention_group(&args);
    const int last = (min((band + 1) * layout.band_rows, ls_attention_rows(&args)) - 1) / ls_attention_group(&args);
    const bool is_aligned = (low_bits(mask.data, 15) | mask.nb[1] | mask.nb[3]) % VEC16 == 0;
    const bool is_plain = (tile + 1) * KEYS <= args.k.ne[1] && (!mask.data || (is_aligned && mask.ne[2] == 1));
    const block_mask found = !is_plain   ? TILE_UNEVEN
                             : mask.data ? scan_token_masks(mask, stream, first, last, tile)
                                         : TILE_EVEN;
    if (lane_index() == 0) {
        block_mask_of(args, layout, ctx, stream, band)[tile] = found;
    }
}

DEVICE void pack(const kernel_context &ctx, const ls_attention_args &args, const ls_prefill_layout &layout, int number,
                 bool takes_values) {
    extern __shared__ __align__(16) char smem_tiles[];
    __shared__ __align__(8) float value_factors[KEYS];
    const ls_view &cache = takes_values ? args.v : args.k;
    /* Heads vary fastest, as they do in the host's cache. */
    const int head = number % args.heads;
    const int tile = number / args.heads;
    const producer_reader<KEYS> reader(ctx, args.lists, cache, ls_query_tile_at(&args, 1, head),
                                       ls_staging_pitch(&cache));
    const int bytes = takes_values ? layout.value_bytes : layout.key_bytes;
    char *packed = ctx.scratch + args.packed_at + head * layout.head_bytes + tile * layout.tile_bytes;
    prefill_notes &notes = *reinterpret_cast<prefill_notes *>(packed + layout.key_bytes);
    pdl_wait(ctx);
    if (reader.staging_pitch) {
        reader.stage(tile, shared_address(smem_tiles) + bytes);
    } else if (reader.kind == LS_F16) {
        reader.copy(tile, shared_address(smem_tiles));
    }
    cp_async_wait_all();
    __syncthreads();
    with_cache_kind(reader.kind, [&](auto of) {
        constexpr int KIND = of.KIND;
        takes_values
            ? reader.convert_values<KIND, 1>(tile, smem_tiles + bytes, smem_tiles, notes.exponents, value_factors)
            : reader.convert_keys<KIND, 1>(tile, smem_tiles + bytes, smem_tiles, notes.units);
    });
    if (takes_values) {
        const int first_key = warp_index() * 16;
        __syncwarp();
#pragma unroll 1
        for (int at = first_key * SMEM_TILE_ROW; at < bytes; at += KEYS * SMEM_TILE_ROW) {
            split_into_strip(smem_tiles + at, value_factors + first_key);
        }
    }
    __syncthreads();
    write_out(packed + (takes_values ? layout.tile_bytes - bytes : 0), smem_tiles, bytes);
}

static __global__ void __launch_bounds__(WARPGROUP)
    pack_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args,
                const __grid_constant__ ls_prefill_layout layout, int scans) {
    pdl_trigger();
    const int block = static_cast<int>(blockIdx.x);
    const int scanning_blocks = (scans + WARPS - 1) / WARPS;
    if (block >= scanning_blocks) {
        const int number = block - scanning_blocks;
        const int tiles = args.heads * layout.tiles;
        pack(ctx, args, layout, number < tiles ? number : number - tiles, number < tiles);
        return;
    }
    pdl_wait(ctx);
    if (block * WARPS + warp_index() < scans) {
        scan_mask(ctx, args, layout, block * WARPS + warp_index());
    }
}

/* A dequantizer reads a word past the staged cells. */
static int shared_bytes_for(const ls_view &cache) {
    return ls_smem_tiles_bytes(&cache, KEYS) + KEYS * ls_staging_pitch(&cache) + VEC16;
}

int launch_attention_packing(const ls_attention_args &args, const ls_launch_config *how) {
    const ls_prefill_layout layout = ls_prefill_layout_for(&args);
    const int64_t streams = (args.first_head + args.heads - 1) / args.k.ne[2] - args.first_head / args.k.ne[2] + 1;
    const int scans = static_cast<int>(streams * layout.bands * layout.tiles);
    const grid_shape shape = {ls_ceil_div(scans, WARPS) + 2 * args.heads * layout.tiles, WARPGROUP,
                              max(shared_bytes_for(args.k), shared_bytes_for(args.v))};
    return launch<pack_kernel>(how, shape, args, layout, scans);
}
