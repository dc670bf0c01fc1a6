/* The portable attention kernel's reader of keys and values: from the cache, through registers, to f16 panels.
 * It takes a slice of 128 elements of each cell at a time, and a warp reads 16 cells. */
#ifndef LS_CUDA_ATTENTION_CELLS_SM80_CUH
#define LS_CUDA_ATTENTION_CELLS_SM80_CUH

#include "kernels/cuda/attention/cell.cuh"
#include "kernels/cuda/common/launch.cuh"

constexpr int KEYS = LS_PORTABLE_KEYS;
constexpr int SLICE = 128;
constexpr int SLICE_UNITS = SLICE / UNIT_ELEMENTS;
constexpr int ALIGNED_F16 = LS_TYPE_UNKNOWN;

/* The row of the panels that this lane reads, in a half of its warp's 16. */
DEVICE int panel_row(int half) {
    return static_cast<int>(threadIdx.x) / WARP * 16 + half * 8 + lane_index() / 4;
}

/* The transposed values give thread t rows 2t, 2t + 1, 2t + 8 and 2t + 9. Those hold four neighbouring keys. */
DEVICE int key_in_row(int row) {
    return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
}

/* Blocks are aligned to 2 bytes only, and nothing past one may be read. */
template <int TYPE> DEVICE uint4 decode_unit(const char *cell, int unit) {
    using format = cell_format<TYPE>;
    const char *block = cell + unit / 4 * ls_block_bytes(TYPE);
    const int part = unit % 4;
    const char *codes = block + format::HEADER + format::HAS_FIFTH * 4 + (TYPE == LS_Q8_0 ? part : part % 2) * 8;
    const uint32_t fifth_bits = format::HAS_FIFTH ? byte_at(block + format::HEADER + part) : 0;
    const format scales(block);
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        pairs[i] = scales.pair(half_at(codes + 2 * i) >> (TYPE == LS_Q8_0 ? 0 : part / 2 * 4), fifth_bits >> 2 * i, 0);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

template <int TYPE> DEVICE uint4 read_unit(const char *cell, int unit, int size) {
    if (unit * UNIT_ELEMENTS >= size) {
        return {};
    }
    if constexpr (TYPE == ALIGNED_F16) {
        return reinterpret_cast<const uint4 *>(cell)[unit];
    } else if constexpr (ls_block_elements(TYPE) == 1) {
        return convert_unit<TYPE>(cell, unit, size);
    } else {
        return decode_unit<TYPE>(cell, unit);
    }
}

/* The four lanes of a row take every fourth unit. Odd rows start four units on, in the other banks. */
template <int TYPE> DEVICE void read_units(const char *const (&cells)[2], int slice, int size, char *panels) {
    constexpr int TURNS = 2 * SLICE_UNITS / 4;
    constexpr int BATCH = TYPE == ALIGNED_F16 ? TURNS : ls_block_elements(TYPE) == 1 ? 2 : 4;
    const auto unit_of = [](int turn) { return (turn / 2 * 4) ^ (lane_index() % 8); };
#pragma unroll 1
    for (int first = 0; first < TURNS; first += BATCH) {
        uint4 units[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            units[i] = read_unit<TYPE>(cells[i % 2], slice * SLICE_UNITS + unit_of(first + i), size);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            *reinterpret_cast<uint4 *>(panels + panel_offset(KEYS, panel_row(i % 2), unit_of(first + i))) = units[i];
        }
    }
}

/* One copy of every type's decoder serves all its callers. */
static __device__ __noinline__ void read_slice(int type, const char *first, const char *second, int slice, int size,
                                               char *panels) {
    __builtin_assume(__isGlobal(first) && __isGlobal(second) && __isShared(panels));
#define LS_READ(name)                                                                                                  \
    case LS_##name: return read_units<LS_##name>({first, second}, slice, size, panels);
    switch (type) {
        LS_CACHE_TYPES(LS_READ)
    default: return read_units<ALIGNED_F16>({first, second}, slice, size, panels);
    }
#undef LS_READ
}

/* One head of a cache. A cell past the last repeats it, and counts as masked. */
struct cell_reader {
    const ticket &job;
    const ls_cell_lists &lists;
    const ls_view &view;
    int stream;
    const char *head;

    METHOD cell_reader(const ticket &launch, const ls_cell_lists &cell_lists, const ls_view &cache, ls_query_tile at)
        : job(launch), lists(cell_lists), view(cache), stream(at.stream),
          head(ls_row_at(&cache, 0, at.kv_head, at.stream)) {}

    METHOD int size() const {
        return static_cast<int>(view.ne[0]);
    }

    METHOD int slices() const {
        return (size() + SLICE - 1) / SLICE;
    }

    METHOD const char *cell(int tile, int half) const {
        const int key = min(tile * KEYS + key_in_row(panel_row(half)), static_cast<int>(view.ne[1]) - 1);
        return head + ls_cell_of_key(&lists, stream, key, &job.trace->bad_index, job.tag) * view.nb[1];
    }

    /* Starts the warp's cells on their way to L2. */
    METHOD void prefetch(int tile) const {
        constexpr int LINE = 128;
        const int bytes = size() / (ls_is_quantized(view.type) ? LS_GROUP : 1) * static_cast<int>(view.nb[0]);
#pragma unroll 1
        for (int at = lane_index() % 4 * LINE; at < bytes; at += 4 * LINE) {
            prefetch_line(cell(tile, 0) + at);
            prefetch_line(cell(tile, 1) + at);
        }
    }

    /* Replaces the warp's rows of the panels, with zeros past the end of a cell. */
    METHOD void read(int tile, int slice, char *panels) const {
        const bool aligned = view.type == LS_F16 && (low_bits(head, UNIT - 1) | view.nb[1] | size() * 2) % UNIT == 0;
        __syncwarp();
        read_slice(aligned ? ALIGNED_F16 : static_cast<int>(view.type), cell(tile, 0), cell(tile, 1), slice, size(),
                   panels);
        __syncwarp();
    }
};

#endif
