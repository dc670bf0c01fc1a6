/* One warpgroup loads a tile of keys or values from the KV cache into f16 smem tiles. Aligned f16 is copied straight
 * there. Quantized cells go to a staging area first, and other floats pass through registers. */
#ifndef LS_CUDA_ATTENTION_CACHE_CUH
#define LS_CUDA_ATTENTION_CACHE_CUH

#include "kernels/cuda/attention/cell.cuh"
#include "kernels/cuda/common/launch.cuh"

/* Dequantizes the 32 elements of a block, in their own order. */
template <int TYPE> DEVICE void dequantize_block(const char *block, uint4 (&vec16s)[4]) {
    using format = cell_format<TYPE>;
    loose_words<TYPE == LS_Q8_0 ? 8 : 4 + format::HAS_FIFTH> bytes;
    bytes.load(block + format::HEADER);
    const format scales(block);
    uint32_t pairs[LS_GROUP / 2];
#pragma unroll
    for (int i = 0; i < LS_GROUP / 2; i++) {
        const int word = i / 2;
        const uint32_t codes =
            TYPE == LS_Q8_0 ? bytes.word(word) : bytes.word(format::HAS_FIFTH + word % 4) >> word / 4 * 4;
        pairs[i] = scales.pair(codes, bytes.word(0) >> word * 4, i % 2);
    }
#pragma unroll
    for (int vec16 = 0; vec16 < 4; vec16++) {
        vec16s[vec16] = {pairs[vec16 * 4], pairs[vec16 * 4 + 1], pairs[vec16 * 4 + 2], pairs[vec16 * 4 + 3]};
    }
}

/* Reads one head of a cache. A key past the last reads the last cell again, and counts as masked. */
template <int KEYS> struct cache_reader {
    const kernel_context &ctx;
    const ls_cell_lists &lists;
    int stream;
    const char *head;
    int64_t pitch;
    int size, last, cell_bytes;
    int type;          /* LS_TYPE_UNKNOWN for f16 that can be copied as it is */
    int staging_pitch; /* 0 unless the cells are quantized */

    METHOD cache_reader(const kernel_context &context, const ls_cell_lists &cell_lists, const ls_view &view,
                        ls_query_tile at, int staged_pitch)
        : ctx(context), lists(cell_lists), stream(at.stream), head(ls_row_at(&view, 0, at.kv_head, at.stream)),
          pitch(view.nb[1]), size(static_cast<int>(view.ne[0])), last(static_cast<int>(view.ne[1]) - 1),
          cell_bytes(static_cast<int>(view.nb[0]) * (staged_pitch ? size / LS_GROUP : size)),
          type(view.type == LS_F16 && (low_bits(head, 15) | pitch | cell_bytes) % VEC16 == 0
                   ? LS_TYPE_UNKNOWN
                   : static_cast<int>(view.type)),
          staging_pitch(staged_pitch) {}

    static METHOD int thread() {
        return static_cast<int>(threadIdx.x % WARPGROUP);
    }

    METHOD const char *cell(int tile, int key) const {
        return head +
               ls_cell_of_key(&lists, stream, min(tile * KEYS + key, last), &ctx.trace->bad_index, ctx.tag) * pitch;
    }

    /* Prefetches a tile's part of the list of cells to L1, so that its copies can start at once. */
    METHOD void prefetch_list(int tile) const {
        if (lists.cells && thread() < KEYS) {
            prefetch_l1(lists.cells + stream * lists.pitch + min(tile * KEYS + thread(), last));
        }
    }

    /* Prefetches a tile to L2. This may run before pdl_wait, so it does nothing where it would have to read a list. */
    METHOD void prefetch(int tile) const {
#pragma unroll 1
        for (int at = thread() / KEYS * 64; at < cell_bytes && last >= 0 && !lists.cells; at += WARPGROUP / KEYS * 64) {
            prefetch_l2(cell(tile, thread() % KEYS) + at);
        }
    }

    /* Copies quantized cells to the staging area. Copies start and end at multiples of 16, so they may read up to 14
     * bytes of a neighbour or of padding. */
    METHOD void stage(int tile, uint32_t staging) const {
        constexpr int LANES = 8; /* for each cell, so that an instruction asks for whole lines */
        constexpr int PASS = WARPGROUP / LANES;
#pragma unroll 1
        for (int at = thread() % LANES * VEC16; at < staging_pitch; at += LANES * VEC16) {
#pragma unroll
            for (int key = 0; key < KEYS; key += PASS) {
                const char *first = cell(tile, key + thread() / LANES);
                const int skipped = at - low_bits(first, 15);
                if (skipped < cell_bytes) {
                    cp_async(staging + (key + thread() / LANES) * staging_pitch + at, first + skipped);
                }
            }
        }
    }

    METHOD void copy(int tile, uint32_t smem_tiles) const {
        constexpr int PASS = WARPGROUP / SMEM_TILE_VEC16S;
        const int key = thread() / SMEM_TILE_VEC16S;
        const int first = thread() % SMEM_TILE_VEC16S * VEC16;
        uint32_t to = smem_tiles + smem_tile_offset(KEYS, key, thread() % SMEM_TILE_VEC16S);
        if (!lists.cells && cell_bytes == 2 * SMEM_TILE_ROW &&
            (tile + 1) * KEYS - 1 <= last) { /* the usual case, in a third of the instructions */
            const char *from = head + (tile * KEYS + key) * pitch + first;
#pragma unroll
            for (int i = 0; i < KEYS / PASS; i++, from += PASS * pitch) {
                cp_async(to + i * PASS * SMEM_TILE_ROW, from);
                cp_async(to + (KEYS + i * PASS) * SMEM_TILE_ROW, from + SMEM_TILE_ROW);
            }
            return;
        }
        const char *rows[KEYS / PASS];
#pragma unroll
        for (int i = 0; i < KEYS / PASS; i++) {
            rows[i] = cell(tile, key + i * PASS);
        }
#pragma unroll 1
        for (int at = first; at < vec16s_of(size) * VEC16; at += SMEM_TILE_ROW, to += KEYS * SMEM_TILE_ROW) {
#pragma unroll
            for (int i = 0; i < KEYS / PASS; i++) {
                cp_async_or_zeros(to + i * PASS * SMEM_TILE_ROW, rows[i] + at, at >= cell_bytes);
            }
        }
    }

    /* Neighbouring threads take neighbouring cells, whose pitch spreads them over the banks. */
    template <int TYPE> METHOD void dequantize(int tile, const char *staging, char *smem_tiles) const {
        const int key = thread() % KEYS;
        const char *blocks = staging + key * staging_pitch + low_bits(cell(tile, key), 15);
#pragma unroll 1
        for (int block = thread() / KEYS; block < size / LS_GROUP; block += WARPGROUP / KEYS) {
            uint4 vec16s[4];
            dequantize_block<TYPE>(blocks + block * ls_block_bytes(TYPE), vec16s);
            const int first = smem_tile_offset(KEYS, key, block * 4);
#pragma unroll
            for (int vec16 = 0; vec16 < 4; vec16++) {
                *reinterpret_cast<uint4 *>(smem_tiles + (first ^ vec16 * VEC16)) = vec16s[vec16];
            }
        }
    }

    template <int TYPE> METHOD void convert(int tile, char *smem_tiles) const {
#pragma unroll 1
        for (int vec16 = thread() % SMEM_TILE_VEC16S; vec16 < vec16s_of(size); vec16 += SMEM_TILE_VEC16S) {
#pragma unroll 1
            for (int key = thread() / SMEM_TILE_VEC16S; key < KEYS; key += WARPGROUP / SMEM_TILE_VEC16S) {
                *reinterpret_cast<uint4 *>(smem_tiles + smem_tile_offset(KEYS, key, vec16)) =
                    convert_vec16<TYPE>(cell(tile, key), vec16, size);
            }
        }
    }

    /* The tile is complete once the warpgroup's cp.async copies have landed. */
    METHOD void load(int tile, const char *staging, char *smem_tiles) const {
        if (type == LS_TYPE_UNKNOWN) {
            copy(tile, shared_address(smem_tiles));
            return;
        }
#define LS_LOAD(name)                                                                                                  \
    case LS_##name:                                                                                                    \
        if constexpr (LS_##name##_ELEMENTS == 1) {                                                                     \
            convert<LS_##name>(tile, smem_tiles);                                                                      \
        } else {                                                                                                       \
            dequantize<LS_##name>(tile, staging, smem_tiles);                                                          \
        }                                                                                                              \
        break;
        switch (type) { LS_CACHE_TYPES(LS_LOAD) }
#undef LS_LOAD
    }
};

#endif
