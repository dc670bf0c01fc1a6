/* Loads keys and values for sm_80 attention: from the KV cache, through registers, into f16 smem tiles. It takes a
 * segment of 128 elements of each cell at a time, and a warp reads 16 cells. */
#ifndef LS_CUDA_ATTENTION_CELLS_SM80_CUH
#define LS_CUDA_ATTENTION_CELLS_SM80_CUH

#include "kernels/cuda/attention/cell.cuh"
#include "kernels/cuda/common/launch.cuh"

constexpr int KEYS = LS_SM80_KEYS;
constexpr int SEGMENT = 128;
constexpr int SEGMENT_VEC16S = SEGMENT / VEC16_ELEMENTS;
constexpr int ALIGNED_F16 = LS_TYPE_UNKNOWN;

/* The row of the smem tiles that this lane reads, in the given half of its warp's 16 rows. */
DEVICE int smem_tile_row(int half) {
    return static_cast<int>(threadIdx.x) / WARP * 16 + half * 8 + lane_index() / 4;
}

/* The key that a row of the smem tiles holds. ldmatrix.trans gives thread t rows 2t, 2t + 1, 2t + 8 and 2t + 9, so
 * those hold four neighbouring keys. */
DEVICE int key_in_row(int row) {
    return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
}

/* Blocks are aligned to 2 bytes only, and nothing past one may be read. */
template <int TYPE> DEVICE uint4 dequantize_vec16(const char *cell, int vec16) {
    using format = cell_format<TYPE>;
    const char *block = cell + vec16 / 4 * ls_block_bytes(TYPE);
    const int part = vec16 % 4;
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

template <int TYPE> DEVICE uint4 read_vec16(const char *cell, int vec16, int size) {
    if (vec16 * VEC16_ELEMENTS >= size) {
        return {};
    }
    if constexpr (TYPE == ALIGNED_F16) {
        return reinterpret_cast<const uint4 *>(cell)[vec16];
    } else if constexpr (ls_block_elements(TYPE) == 1) {
        return convert_vec16<TYPE>(cell, vec16, size);
    } else {
        return dequantize_vec16<TYPE>(cell, vec16);
    }
}

/* The four lanes of a row each take every fourth vec16. Odd rows start four vec16s later, in the other banks. */
template <int TYPE> DEVICE void read_vec16s(const char *const (&cells)[2], int segment, int size, char *smem_tiles) {
    constexpr int TURNS = 2 * SEGMENT_VEC16S / 4;
    constexpr int BATCH = TYPE == ALIGNED_F16 ? TURNS : ls_block_elements(TYPE) == 1 ? 2 : 4;
    const auto vec16_of = [](int turn) { return (turn / 2 * 4) ^ (lane_index() % 8); };
#pragma unroll 1
    for (int first = 0; first < TURNS; first += BATCH) {
        uint4 vec16s[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            vec16s[i] = read_vec16<TYPE>(cells[i % 2], segment * SEGMENT_VEC16S + vec16_of(first + i), size);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            *reinterpret_cast<uint4 *>(smem_tiles + smem_tile_offset(KEYS, smem_tile_row(i % 2), vec16_of(first + i))) =
                vec16s[i];
        }
    }
}

/* This is not inlined, so that the kernel has only one copy of every type's dequantizer. */
static __device__ __noinline__ void read_segment(int type, const char *first, const char *second, int segment, int size,
                                                 char *smem_tiles) {
    __builtin_assume(__isGlobal(first) && __isGlobal(second) && __isShared(smem_tiles));
#define LS_READ(name)                                                                                                  \
    case LS_##name: return read_vec16s<LS_##name>({first, second}, segment, size, smem_tiles);
    switch (type) {
        LS_CACHE_TYPES(LS_READ)
    default: return read_vec16s<ALIGNED_F16>({first, second}, segment, size, smem_tiles);
    }
#undef LS_READ
}

/* Reads one head of a cache. A key past the last reads the last cell again, and counts as masked. */
struct cell_reader {
    const kernel_context &ctx;
    const ls_cell_lists &lists;
    const ls_view &view;
    int stream;
    const char *head;

    METHOD cell_reader(const kernel_context &context, const ls_cell_lists &cell_lists, const ls_view &cache,
                       ls_query_tile at)
        : ctx(context), lists(cell_lists), view(cache), stream(at.stream),
          head(ls_row_at(&cache, 0, at.kv_head, at.stream)) {}

    METHOD int size() const {
        return static_cast<int>(view.ne[0]);
    }

    METHOD int segments() const {
        return (size() + SEGMENT - 1) / SEGMENT;
    }

    METHOD const char *cell(int tile, int half) const {
        const int key = min(tile * KEYS + key_in_row(smem_tile_row(half)), static_cast<int>(view.ne[1]) - 1);
        return head + ls_cell_of_key(&lists, stream, key, &ctx.trace->bad_index, ctx.tag) * view.nb[1];
    }

    /* Prefetches the warp's cells to L2. */
    METHOD void prefetch(int tile) const {
        constexpr int LINE = 128;
        const int bytes = size() / (ls_is_quantized(view.type) ? LS_GROUP : 1) * static_cast<int>(view.nb[0]);
#pragma unroll 1
        for (int at = lane_index() % 4 * LINE; at < bytes; at += 4 * LINE) {
            prefetch_l2(cell(tile, 0) + at);
            prefetch_l2(cell(tile, 1) + at);
        }
    }

    /* Replaces the warp's rows of the smem tiles, with zeros past the end of a cell. */
    METHOD void read(int tile, int segment, char *smem_tiles) const {
        const bool aligned = view.type == LS_F16 && (low_bits(head, VEC16 - 1) | view.nb[1] | size() * 2) % VEC16 == 0;
        __syncwarp();
        read_segment(aligned ? ALIGNED_F16 : static_cast<int>(view.type), cell(tile, 0), cell(tile, 1), segment, size(),
                     smem_tiles);
        __syncwarp();
    }
};

#endif
