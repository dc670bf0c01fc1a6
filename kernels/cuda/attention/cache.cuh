/* One warpgroup loads a tile of keys or values from the KV cache into f16 smem tiles. Aligned f16 is copied straight
 * there. Quantized cells are copied to a staging area, and other floats are read where they lie. Each warp then converts
 * a quarter of the cells. */
#ifndef LS_CUDA_ATTENTION_CACHE_CUH
#define LS_CUDA_ATTENTION_CACHE_CUH

#include "kernels/cuda/attention/cell.cuh"
#include "kernels/cuda/common/launch.cuh"

/* An f16 cell that has been copied to a row of the smem tiles. */
template <int KEYS> struct copied_cell {
    const char *smem_tiles;
    int row, size;

    METHOD int shift(int, int) const {
        return 0;
    }

    METHOD cell_block read(int block, int) const {
        const int first = smem_tile_offset(KEYS, row, block * BLOCK_VEC16S);
        cell_block out;
        if (block * LS_GROUP < size) {
#pragma unroll
            for (int i = 0; i < BLOCK_VEC16S; i++) {
                out.set(i, *reinterpret_cast<const uint4 *>(smem_tiles + (first ^ i * VEC16)));
            }
        }
        return out;
    }
};

/* Reads one head of a cache. A key past the last reads the last cell again, and counts as masked. */
template <int KEYS> struct cache_reader {
    const kernel_context &ctx;
    const ls_cell_lists &lists;
    int stream;
    const char *head;
    int64_t pitch;
    int size, last, cell_bytes;
    int type, kind;
    int staging_pitch; /* 0 unless the cells are quantized */

    METHOD cache_reader(const kernel_context &context, const ls_cell_lists &cell_lists, const ls_view &view,
                        ls_query_tile at, int staged_pitch)
        : ctx(context), lists(cell_lists), stream(at.stream), head(ls_row_at(&view, 0, at.kv_head, at.stream)),
          pitch(view.nb[1]), size(static_cast<int>(view.ne[0])), last(static_cast<int>(view.ne[1]) - 1),
          cell_bytes(static_cast<int>(view.nb[0]) * (staged_pitch ? size / LS_GROUP : size)),
          type(static_cast<int>(view.type)), kind(kind_of(view, head)), staging_pitch(staged_pitch) {}

    static METHOD int thread() {
        return static_cast<int>(threadIdx.x % WARPGROUP);
    }

    METHOD const char *cell(int tile, int key) const {
        return head +
               ls_cell_of_key(&lists, stream, min(tile * KEYS + key, last), &ctx.trace->bad_index, ctx.tag) * pitch;
    }

    /* Prefetches a tile to L2. Unless the cells are listed, this may run before pdl_wait. */
    METHOD void prefetch(int tile) const {
        constexpr int LANES = WARPGROUP / KEYS;
        const char *first = cell(tile, thread() / LANES);
#pragma unroll 1
        for (int at = thread() % LANES * 64; at < cell_bytes; at += LANES * 64) {
            prefetch_l2(first + at);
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

    /* Calls visit(key, cell, is_copied) for this lane's cells, once the warpgroup's copies have landed. */
    template <typename Visitor>
    METHOD void for_each_cell(int tile, const char *staging, const char *smem_tiles, Visitor visit) const {
        with_cache_kind(kind, [&](auto of) {
#pragma unroll 1
            for (int done = 0; done < KEYS / 4; done += WARP_CELLS) {
                const int key = thread() / WARP * (KEYS / 4) + done + thread() % WARP_CELLS;
                if constexpr (of.KIND == LS_F16) {
                    visit(key, copied_cell<KEYS>{smem_tiles, key, size}, true);
                } else {
                    using stored = stored_cell<of.KIND, true>;
                    const char *from = cell(tile, key);
                    from = stored::IS_QUANTIZED ? staging + key * staging_pitch + low_bits(from, 15) : from;
                    visit(key, stored{from, size, type}, false);
                }
            }
        });
    }

    /* Leaves the keys' integers in the smem tiles, and their units in `units`, as [part][key]. */
    METHOD void convert_keys(int tile, const char *staging, char *smem_tiles, float *units) const {
        for_each_cell(tile, staging, smem_tiles, [&](int key, auto cell, bool) {
#pragma unroll 1
            for (int part = 0; part < parts_of(size); part++) {
                const int shift = cell.shift(part, part + 1);
                cell_block block = cell.read(block_of_lane(part), shift);
                units[part * KEYS + key] = block.round_key(shift);
                block.store<KEYS>(smem_tiles, key, block_of_lane(part), size);
            }
        });
    }

    /* Leaves the values' f16 numbers in the smem tiles, and their value_scale in the two arrays. */
    METHOD void convert_values(int tile, const char *staging, char *smem_tiles, int *exponents, float *factors) const {
        for_each_cell(tile, staging, smem_tiles, [&](int key, auto cell, bool is_copied) {
            const int shift = cell.shift(0, parts_of(size));
            uint32_t largest = 0;
#pragma unroll 1
            for (int part = 0; part < parts_of(size); part++) {
                const cell_block block = cell.read(block_of_lane(part), shift);
                largest = max(largest, block.largest());
                if (!is_copied) {
                    block.store<KEYS>(smem_tiles, key, block_of_lane(part), size);
                }
            }
            const value_scale scale(largest_of_cell(largest), shift);
            exponents[key] = scale.exponent;
            factors[key] = scale.factor;
        });
    }
};

#endif
