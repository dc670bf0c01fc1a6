/* A tile of keys or values, from the cache as the host stores it to f16 panels in shared memory. */
#ifndef LS_CUDA_ATTENTION_CACHE_CUH
#define LS_CUDA_ATTENTION_CACHE_CUH

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/wgmma.cuh"

constexpr int ATTENTION_THREADS = 2 * WARPGROUP;
constexpr int UNIT_ELEMENTS = UNIT / 2;
constexpr int PANEL_UNITS = PANEL_ROW / UNIT;

/* The cells of one head that a tile covers. */
struct cache_tile {
    const char *cells;
    int64_t pitch;
    int size;  /* elements in a cell */
    int count; /* cells that exist */
    int keys;  /* rows of a panel */
};

/* A step reads 16 elements, so a cell is filled up to that with zeros. */
DEVICE int units_of(int size) {
    return (size + LS_STEP - 1) / LS_STEP * 2;
}

DEVICE uint4 pack_unit(const float (&x)[UNIT_ELEMENTS]) {
    return {pack_f16(x[0], x[1]), pack_f16(x[2], x[3]), pack_f16(x[4], x[5]), pack_f16(x[6], x[7])};
}

/* Eight elements of a cell, as ls_group_value gives them. Blocks are only 2-byte aligned. */
template <int TYPE> DEVICE uint4 read_unit(const char *cell, int unit, int size) {
    float x[UNIT_ELEMENTS];
    if constexpr (TYPE == LS_F32 || TYPE == LS_F16 || TYPE == LS_BF16) {
#pragma unroll
        for (int i = 0; i < UNIT_ELEMENTS; i++) {
            const int at = unit * UNIT_ELEMENTS + i;
            x[i] = ls_load_float(TYPE, cell + min(at, size - 1) * ls_block_bytes(TYPE));
            x[i] = at < size ? x[i] : 0.0F;
        }
    } else {
        constexpr bool HAS_MINIMUM = TYPE == LS_Q4_1 || TYPE == LS_Q5_1;
        constexpr bool HAS_FIFTH = TYPE == LS_Q5_0 || TYPE == LS_Q5_1;
        constexpr float CENTRE = TYPE == LS_Q8_0 ? 128 : HAS_MINIMUM ? 0 : HAS_FIFTH ? 16 : 8;
        const uint16_t *block = reinterpret_cast<const uint16_t *>(cell + unit / 4 * ls_block_bytes(TYPE));
        const uint16_t *pairs =
            block + 1 + HAS_MINIMUM + 2 * HAS_FIFTH + (TYPE == LS_Q8_0 ? unit % 4 : unit % 2) * 4;
        const float scale = ls_from_f16(block[0]);
        const uint32_t fifth = HAS_FIFTH ? block[1 + HAS_MINIMUM + unit / 2 % 2] >> unit % 2 * 8 : 0;
#pragma unroll
        for (int i = 0; i < UNIT_ELEMENTS; i++) {
            const uint32_t pair = pairs[i / 2];
            const uint32_t bytes = TYPE == LS_Q8_0
                                       ? pair ^ 0x8080
                                       : (pair >> (unit & 2) * 2 & 0x0F0F) | (fifth >> i & 1) * 0x1010;
            /* 2^23 + n has n in its low byte. That is four times as fast as a conversion. */
            x[i] =
                scale * (ls_from_bits(__byte_perm(bytes, 0x4B000000, 0x7440 + i % 2)) - (0x1p23F + CENTRE));
            x[i] = HAS_MINIMUM ? x[i] + ls_from_f16(block[1]) : x[i];
        }
    }
    return pack_unit(x);
}

/* Eight lanes take a panel's row of one cell. A cell that does not exist repeats the last; it counts as
 * masked. */
template <int TYPE> static __device__ __noinline__ void convert_tile(cache_tile tile, char *panels) {
    constexpr int BATCH = 4; /* loads in flight hide the latency, since nothing else does */
    constexpr int PASS_ROWS = ATTENTION_THREADS / PANEL_UNITS;
    const int units = units_of(tile.size);
    const int rows = (units + PANEL_UNITS - 1) / PANEL_UNITS * tile.keys;
    const int shift = __ffs(tile.keys) - 1;
    const int in_row = static_cast<int>(threadIdx.x) % PANEL_UNITS;
    for (int first = static_cast<int>(threadIdx.x) / PANEL_UNITS; first < rows; first += BATCH * PASS_ROWS) {
        uint4 converted[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int row = first + i * PASS_ROWS;
            converted[i] =
                read_unit<TYPE>(tile.cells + min(row & (tile.keys - 1), tile.count - 1) * tile.pitch,
                                min((row >> shift) * PANEL_UNITS + in_row, units - 1), tile.size);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int row = first + i * PASS_ROWS;
            if (row < rows) {
                *reinterpret_cast<uint4 *>(panels + panel_offset(0, row, in_row)) = converted[i];
            }
        }
    }
}

struct cache_reader {
    const ls_view &cache;
    const char *head;

    METHOD cache_reader(const ls_view &view, ls_query_tile at)
        : cache(view), head(ls_row_at(&view, 0, at.kv_head, at.stream)) {}

    /* Whether the copy engine can move the cells as they are. */
    METHOD bool is_direct() const {
        return cache.type == LS_F16 &&
               (reinterpret_cast<uintptr_t>(head) | cache.nb[1] | cache.ne[0] * 2) % UNIT == 0;
    }

    template <int KEYS> METHOD cache_tile tile_at(int number) const {
        return {head + number * KEYS * cache.nb[1], cache.nb[1], static_cast<int>(cache.ne[0]),
                min(static_cast<int>(cache.ne[1]) - number * KEYS, KEYS), KEYS};
    }

    template <int KEYS> METHOD void prefetch(int number) const {
        constexpr int CELL_THREADS = ATTENTION_THREADS / KEYS;
        const cache_tile tile = tile_at<KEYS>(number);
        const int key = static_cast<int>(threadIdx.x) / CELL_THREADS;
        const int bytes = static_cast<int>(cache.nb[0]) *
                          (ls_is_quantized(static_cast<int>(cache.type)) ? tile.size / LS_GROUP : tile.size);
        for (int at = threadIdx.x % CELL_THREADS * 64; key < tile.count && at < bytes;
             at += CELL_THREADS * 64) {
            prefetch_line(tile.cells + key * tile.pitch + at);
        }
    }

    /* The tile is there once this thread's copies have been awaited. */
    template <int KEYS> METHOD void load(int number, char *panels) const {
        const cache_tile tile = tile_at<KEYS>(number);
        if (is_direct()) {
            constexpr int PASS_ROWS = ATTENTION_THREADS / PANEL_UNITS;
            const int key = static_cast<int>(threadIdx.x) / PANEL_UNITS;
#pragma unroll 1
            for (int unit = threadIdx.x % PANEL_UNITS; unit < units_of(tile.size); unit += PANEL_UNITS) {
                const uint32_t to = shared_address(panels) + panel_offset(KEYS, key, unit);
#pragma unroll
                for (int i = 0; i < KEYS; i += PASS_ROWS) {
                    copy_async(to + i * PANEL_ROW, tile.cells + (key + i) * tile.pitch + unit * UNIT,
                               key + i < tile.count && unit * UNIT_ELEMENTS < tile.size ? UNIT : 0);
                }
            }
            return;
        }
#define LS_CONVERT(name)                                                                                     \
    case LS_##name: convert_tile<LS_##name>(tile, panels); break;
        switch (cache.type) { LS_CACHE_TYPES(LS_CONVERT) }
#undef LS_CONVERT
    }
};

#endif
