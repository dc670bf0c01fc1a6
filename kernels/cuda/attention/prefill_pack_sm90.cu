/* attention's first kernel for a tall tile: the cache as the tensor cores take it, once for all tiles of rows.
 * Split   a block takes the values, or the keys, of one tile of one KV head. In the blocks before those, a warp surveys
 *         the mask of one tile for one band of rows.
 * Gives   f16 panels of keys that have no boxes, strips of the values' bytes, and the notes that go with those.
 * Bound   by memory. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/key_tma.cuh"
#include "kernels/cuda/attention/values.cuh"

constexpr int KEYS = LS_TALL_KEYS;
constexpr int WARPS = WARPGROUP / WARP;

template <typename Visitor> DEVICE void for_each_unit(int bytes, Visitor visit) {
    for (int at = static_cast<int>(threadIdx.x); at < bytes / UNIT; at += WARPGROUP) {
        visit(at);
    }
}

DEVICE void write_out(char *to, const void *from, int bytes) {
    for_each_unit(bytes, [&](int at) { reinterpret_cast<uint4 *>(to)[at] = static_cast<const uint4 *>(from)[at]; });
}

/* Of a mask that all heads share, for whole tiles. */
DEVICE tile_survey survey_tokens(const ls_view &mask, int stream, int first, int last, int tile) {
    constexpr int UNITS = KEYS / UNIT_ELEMENTS;
    constexpr int BATCH = 4;
    const char *units =
        ls_row_at(&mask, 0, 0, ls_wrap(stream, mask.ne[3])) + (tile * UNITS + lane_index() % UNITS) * UNIT;
    uint32_t seen = 0;
    uint32_t set = 0;
#pragma unroll 1
    for (int token = first + lane_index() / UNITS; token <= last; token += BATCH * WARP / UNITS) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const uint4 m = *reinterpret_cast<const uint4 *>(units + min(token + i * WARP / UNITS, last) * mask.nb[1]);
            survey_unit(m, seen, set);
        }
    }
    return !__any_sync(ALL_LANES, seen) ? TILE_HIDDEN : __any_sync(ALL_LANES, set) ? TILE_UNEVEN : TILE_EVEN;
}

/* To call a tile uneven is always right, and llama.cpp has none of the masks for which that saves looking. */
DEVICE void survey(const ticket &job, const ls_attention_args &args, const ls_tall_layout &layout, int number) {
    const ls_view &mask = args.mask;
    const int tile = number % layout.tiles;
    const int band = number / layout.tiles % layout.bands;
    const int stream = args.first_head / static_cast<int>(args.k.ne[2]) + number / layout.tiles / layout.bands;
    const int first = band * layout.band_rows / ls_attention_group(&args);
    const int last = (min((band + 1) * layout.band_rows, ls_attention_rows(&args)) - 1) / ls_attention_group(&args);
    const bool is_aligned = (low_bits(mask.data, 15) | mask.nb[1] | mask.nb[3]) % UNIT == 0;
    const bool is_plain = (tile + 1) * KEYS <= args.k.ne[1] && (!mask.data || (is_aligned && mask.ne[2] == 1));
    const tile_survey found = !is_plain   ? TILE_UNEVEN
                              : mask.data ? survey_tokens(mask, stream, first, last, tile)
                                          : TILE_EVEN;
    if (lane_index() == 0) {
        survey_of(args, layout, job, stream, band)[tile] = found;
    }
}

DEVICE void pack(const ticket &job, const ls_attention_args &args, const ls_tall_layout &layout, int number,
                 bool takes_values) {
    extern __shared__ __align__(16) char panels[];
    __shared__ __align__(16) tile_notes<KEYS> notes;
    const ls_view &cache = takes_values ? args.v : args.k;
    /* Heads vary fastest, as they do in the host's cache. */
    const int head = number % args.heads;
    const int tile = number / args.heads;
    const cache_reader<KEYS> reader(job, args.lists, cache, ls_query_tile_at(&args, 1, head), ls_staging_pitch(&cache));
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

static __global__ void __launch_bounds__(WARPGROUP)
    pack_kernel(ticket job, const __grid_constant__ ls_attention_args args,
                const __grid_constant__ ls_tall_layout layout, int surveys) {
    admit_next_kernel();
    const int block = static_cast<int>(blockIdx.x);
    const int surveying_blocks = (surveys + WARPS - 1) / WARPS;
    if (block >= surveying_blocks) {
        const int number = block - surveying_blocks;
        const int tiles = args.heads * layout.tiles;
        pack(job, args, layout, number < tiles ? number : number - tiles, number < tiles);
        return;
    }
    await_earlier_kernels(job);
    if (block * WARPS + warp_index() < surveys) {
        survey(job, args, layout, block * WARPS + warp_index());
    }
}

/* A decoder reads a word past the staged cells. */
static int shared_bytes_for(const ls_view &cache) {
    return ls_panels_bytes(&cache, KEYS) + KEYS * ls_staging_pitch(&cache) + UNIT;
}

int launch_attention_packing(const ls_attention_args &args, const ls_launch *how) {
    const ls_tall_layout layout = ls_tall_layout_for(&args);
    const int64_t streams = (args.first_head + args.heads - 1) / args.k.ne[2] - args.first_head / args.k.ne[2] + 1;
    const int surveys = static_cast<int>(streams * layout.bands * layout.tiles);
    const grid_shape shape = {ls_ceil_div(surveys, WARPS) + (boxes_of(args).exist ? 1 : 2) * args.heads * layout.tiles,
                              WARPGROUP, max(shared_bytes_for(args.k), shared_bytes_for(args.v))};
    return launch<pack_kernel>(how, shape, args, layout, surveys);
}
