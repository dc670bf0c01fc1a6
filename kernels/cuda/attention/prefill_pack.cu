/* The first kernel of prefill attention. It packs the KV cache as the tensor cores take it, once for all query rows.
 * Split   a block takes the values, or the keys, of one tile of one KV head, and each warp takes 16 of its cells. The
 *         first blocks make the block mask instead, with a warp for each tile of keys and band of rows.
 * Bound   by memory. */
#include "kernels/cuda/attention/prefill_packed.cuh"
#include "kernels/cuda/attention/values.cuh"

constexpr int WARPS = WARPGROUP / WARP;
static_assert(cache_reader<KEYS>::WARP_KEYS == STRIP_LENGTH, "a warp packs the cells that it has converted");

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

/* Writes one part of a key, which the four lanes of its cell share.
 *
 * Two signed bytes reach from -32,896 to 32,639, and an integer of a key to 32,752. The key's norm leaves room for only
 * one integer that large. So a part that has one is negated, and its unit with it. */
DEVICE void pack_key(char *slab, int width, int key, const cell_block &block, float unit) {
    constexpr float STEP = 0x1p-24F; /* round_key leaves the integers times this, and the unit over it */
    float numbers[BLOCK_VEC16S][VEC16_ELEMENTS];
    float highest = 0.0F;
#pragma unroll
    for (int i = 0; i < LS_GROUP; i++) {
        numbers[i / VEC16_ELEMENTS][i % VEC16_ELEMENTS] = f16_of_pair(block.pairs[i / 2], i % 2);
        highest = fmaxf(highest, f16_of_pair(block.pairs[i / 2], i % 2));
    }
    const float sign = largest_of_cell(highest > 32639 * STEP) ? -1.0F : 1.0F;
    const int first = block_of_lane(0) * LS_GROUP;
    const float factor = sign * (1 / STEP);
    const byte_run runs[] = {{numbers[0], factor}, {numbers[1], factor}, {numbers[2], factor}, {numbers[3], factor}};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        char *to = slab + (first / STRIP_LENGTH + i) * KEY_STRIP + key * VEC16;
        store_if(first < width, to, {runs[0].high[i], runs[1].high[i], runs[2].high[i], runs[3].high[i]});
        store_if(first < width, to + KEYS * VEC16, {runs[0].low[i], runs[1].low[i], runs[2].low[i], runs[3].low[i]});
    }
    store_if(first == 0, reinterpret_cast<float *>(slab + ls_slab_bytes(width) - KEY_WORDS) + place_of_key(key),
             unit * (sign * STEP));
}

DEVICE void pack_keys(char *slab, const ls_prefill_layout &layout, int size, const char *smem_tiles, tile_notes notes) {
#pragma unroll 1
    for (int part = 0; part < layout.parts; part++, slab += ls_slab_bytes(layout.width)) {
#pragma unroll 1
        for (int first = 0; first < STRIP_LENGTH; first += WARP_CELLS) {
            const int key = cache_reader<KEYS>::warp_key() + first + lane_index() % WARP_CELLS;
            pack_key(slab, layout.width, key, copied_cell<KEYS>{smem_tiles, key}.read(block_in_row(part, size), 0),
                     notes.units[part * KEYS + key]);
        }
    }
}

/* Writes the warp's strip of each slice. The padding of the last is left as it is, since its sums are not stored. */
DEVICE void pack_values(char *slab, const ls_prefill_layout &layout, int size, const char *smem_tiles,
                        tile_notes notes) {
    const int lane = lane_index();
    const int first_key = cache_reader<KEYS>::warp_key();
    const int key = first_key + lane % STRIP_LENGTH;
    float2 scales[2];
    load_scales(notes.value_factors + first_key, lane, scales);
#pragma unroll 1
    for (int first = 0; first < size; first += layout.width, slab += ls_slab_bytes(layout.width)) {
        uint32_t *to = reinterpret_cast<uint32_t *>(slab + first_key * 2 * layout.width) + lane;
#pragma unroll 2
        for (int value = first; value < min(first + layout.width, size); value += 16, to += 2 * WARP) {
            value_square square;
            uint32_t high[2], low[2];
            square.load(smem_tiles + (value / 64 * KEYS + first_key) * SMEM_TILE_ROW, value % 64 / VEC16_ELEMENTS,
                        lane);
            square.split(scales, high, low);
            to[0] = high[0], to[WARP] = high[1];
            to[layout.width * 4] = low[0], to[layout.width * 4 + WARP] = low[1];
        }
        if (lane < STRIP_LENGTH) {
            reinterpret_cast<int *>(slab + ls_slab_bytes(layout.width) - KEY_WORDS)[place_of_key(key)] =
                notes.exponents[key];
        }
    }
}

DEVICE void pack(const kernel_context &ctx, const ls_attention_args &args, const ls_prefill_layout &layout, int number,
                 bool takes_values) {
    extern __shared__ __align__(16) char smem_tiles[];
    __shared__ float units[MOST_PARTS * KEYS];
    __shared__ __align__(8) float value_factors[KEYS];
    __shared__ int exponents[KEYS];
    const tile_notes notes = {units, exponents, value_factors};
    /* Heads vary fastest, as they do in the host's cache. */
    const int head = number % args.heads;
    const int tile = number / args.heads;
    const cache_reader<KEYS> reader(ctx, args, takes_values, ls_query_tile_at(&args, 1, head));
    char *packed = packed_head(args, layout, ctx, head) + tile * layout.tile_bytes;
    pdl_wait(ctx);
    reader.copy(tile, shared_address(smem_tiles));
    cp_async_wait_all();
    reader.convert(tile, smem_tiles, notes);
    __syncwarp();
    takes_values
        ? pack_values(packed + layout.parts * ls_slab_bytes(layout.width), layout, reader.size(), smem_tiles, notes)
        : pack_keys(packed, layout, reader.size(), smem_tiles, notes);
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

int launch_attention_packing(const ls_attention_args &args, const ls_launch_config *how) {
    const ls_prefill_layout layout = ls_prefill_layout_for(&args);
    const int64_t streams = (args.first_head + args.heads - 1) / args.k.ne[2] - args.first_head / args.k.ne[2] + 1;
    const int scans = static_cast<int>(streams * layout.bands * layout.tiles);
    const grid_shape shape = {ls_ceil_div(scans, WARPS) + 2 * args.heads * layout.tiles, WARPGROUP,
                              ls_packing_shared(&args)};
    return launch<pack_kernel>(how, shape, args, layout, scans);
}
