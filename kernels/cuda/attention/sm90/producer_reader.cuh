/* How Hopper's own kernels read the KV cache. One warpgroup loads a tile of keys or values into f16 smem tiles. Aligned
 * f16 is copied straight there, and other floats are read where they lie. Quantized cells go to a staging area of their
 * own, which takes more room than cache_reader's way and fewer instructions. Each warp converts a quarter of the
 * cells. */
#ifndef LS_CUDA_ATTENTION_SM90_PRODUCER_READER_CUH
#define LS_CUDA_ATTENTION_SM90_PRODUCER_READER_CUH

#include "kernels/cuda/attention/cache.cuh"

/* Reads one head of a cache. A key past the last reads the last cell again, and counts as masked. */
template <int KEYS> struct producer_reader {
    const kernel_context &ctx;
    const ls_cell_lists &lists;
    int stream;
    const char *head;
    int64_t pitch;
    int size, last, cell_bytes;
    int type, kind, plain_tiles;
    int staging_pitch; /* 0 unless the cells are quantized */

    METHOD producer_reader(const kernel_context &context, const ls_cell_lists &cell_lists, const ls_view &view,
                           ls_query_tile at, int staged_pitch)
        : ctx(context), lists(cell_lists), stream(at.stream), head(ls_row_at(&view, 0, at.kv_head, at.stream)),
          pitch(view.nb[1]), size(static_cast<int>(view.ne[0])), last(static_cast<int>(view.ne[1]) - 1),
          cell_bytes(static_cast<int>(view.nb[0]) * (staged_pitch ? size / LS_GROUP : size)),
          type(static_cast<int>(view.type)), kind(kind_of(view, head)),
          plain_tiles(lists.cells || pitch % VEC16 ? 0 : (last + 1) / KEYS), staging_pitch(staged_pitch) {}

    static METHOD int thread() {
        return static_cast<int>(threadIdx.x % WARPGROUP);
    }

    METHOD const char *cell(int tile, int key) const {
        return head +
               ls_cell_of_key(&lists, stream, min(tile * KEYS + key, last), &ctx.trace->bad_index, ctx.tag) * pitch;
    }

    /* Whether the tile's cells all exist and follow one another, so that their addresses take one addition each. */
    METHOD bool is_plain(int tile) const {
        return tile < plain_tiles;
    }

    /* Prefetches a tile to L2. Unless the cells are listed, this may run before pdl_wait. */
    METHOD void prefetch(int tile) const {
        const int key = thread() / (WARPGROUP / KEYS);
        const char *from = __builtin_expect(is_plain(tile), 1) ? head + (tile * KEYS + key) * pitch : cell(tile, key);
        prefetch_cell<WARPGROUP / KEYS>(from, cell_bytes);
    }

    /* Copies quantized cells to the staging area. Copies start and end at multiples of 16, so they may read up to 14
     * bytes of a neighbour or of padding. */
    METHOD void stage(int tile, uint32_t staging) const {
        constexpr int LANES = 8; /* for each cell, so that an instruction asks for whole lines */
        constexpr int PASS = WARPGROUP / LANES;
        if (__builtin_expect(is_plain(tile), 1)) {
            const int skew = low_bits(head, 15);
            const char *from = head - skew + (tile * KEYS + thread() / LANES) * pitch;
#pragma unroll 1
            for (int at = thread() % LANES * VEC16; at < skew + cell_bytes; at += LANES * VEC16) {
#pragma unroll
                for (int key = 0; key < KEYS; key += PASS) {
                    cp_async(staging + (key + thread() / LANES) * staging_pitch + at, from + at + key * pitch);
                }
            }
            return;
        }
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

    /* A warp copies the cells that it converts, so it need not wait for the others. */
    METHOD void copy(int tile, uint32_t smem_tiles) const {
        constexpr int PASS = WARP / SMEM_TILE_VEC16S;
        constexpr int PASSES = KEYS / 4 / PASS;
        const int key = thread() / WARP * (KEYS / 4) + thread() % WARP / SMEM_TILE_VEC16S;
        const int first = thread() % SMEM_TILE_VEC16S * VEC16;
        const int offset = smem_tile_offset(KEYS, key, thread() % SMEM_TILE_VEC16S);
        const auto to = [&](int pass) {
            return smem_tiles + (offset ^ pass % 2 * PASS * VEC16) + pass * PASS * SMEM_TILE_ROW;
        };
        int at = first;
        if (__builtin_expect(is_plain(tile) && cell_bytes % SMEM_TILE_ROW == 0, 1)) {
            const char *from = head + (tile * KEYS + key) * pitch + first;
#pragma unroll 1
            for (; at < cell_bytes;
                 at += 2 * SMEM_TILE_ROW, from += 2 * SMEM_TILE_ROW, smem_tiles += 2 * KEYS * SMEM_TILE_ROW) {
#pragma unroll
                for (int pass = 0; pass < PASSES; pass++) {
                    cp_async(to(pass), from + pass * PASS * pitch);
                    if (at + SMEM_TILE_ROW < cell_bytes) {
                        cp_async(to(pass) + KEYS * SMEM_TILE_ROW, from + pass * PASS * pitch + SMEM_TILE_ROW);
                    }
                }
            }
            return;
        }
        const char *rows[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            rows[pass] = cell(tile, key + pass * PASS);
        }
#pragma unroll 1
        for (; at < vec16s_of(size) * VEC16; at += SMEM_TILE_ROW, smem_tiles += KEYS * SMEM_TILE_ROW) {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                cp_async_or_zeros(to(pass), rows[pass] + at, at >= cell_bytes);
            }
        }
    }

    /* One of the tile's cells, once its copies have landed. */
    template <int KIND> METHOD auto source(int tile, int key, const char *staging, const char *smem_tiles) const {
        if constexpr (KIND == LS_F16) {
            return copied_cell<KEYS>{smem_tiles, key};
        } else if constexpr (ls_block_elements(KIND) > 1) {
            const int skew = low_bits(__builtin_expect(is_plain(tile), 1) ? head : cell(tile, key), 15);
            return staged_cell<KIND, 0>{staging + key * staging_pitch + skew, size, 0};
        } else {
            return float_cell<KIND>{cell(tile, key), size, type};
        }
    }

    /* Calls visit(key, cells) for this lane's cells, up to AT_ONCE at a time, so that their latencies overlap. They lie
     * WARP_CELLS apart, from `key`. */
    template <int KIND, int AT_ONCE, typename Visitor>
    METHOD void for_each_cell(int tile, const char *staging, const char *smem_tiles, Visitor visit) const {
        constexpr int MINE = KEYS / 4 / WARP_CELLS;
        constexpr int COUNT = AT_ONCE < MINE ? AT_ONCE : MINE;
#pragma unroll 1
        for (int done = 0; done < MINE; done += COUNT) {
            const int key = (thread() / WARP * MINE + done) * WARP_CELLS + thread() % WARP_CELLS;
            decltype(source<KIND>(tile, key, staging, smem_tiles)) cells[COUNT];
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                cells[i] = source<KIND>(tile, key + i * WARP_CELLS, staging, smem_tiles);
            }
            visit(key, cells);
        }
    }

    /* Leaves the keys' integers in the smem tiles, and their units in `units`, as [part][key]. */
    template <int KIND, int AT_ONCE>
    METHOD void convert_keys(int tile, const char *staging, char *smem_tiles, float *units) const {
        for_each_cell<KIND, AT_ONCE>(tile, staging, smem_tiles, [&](int key, const auto &cells) {
            constexpr int COUNT = sizeof cells / sizeof cells[0];
            int part = 0;
#pragma unroll 1
            do {
                const int block = block_in_row(part, size);
                cell_block blocks[COUNT];
                int shifts[COUNT];
                float squares[COUNT];
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    shifts[i] = cells[i].shift(part, part + 1);
                    blocks[i] = cells[i].read(block, shifts[i]);
                }
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    squares[i] = blocks[i].squares(block_of_lane(part) * LS_GROUP < size);
                }
                if constexpr (KIND == LS_F16) {
                    __syncwarp(); /* the cells change in place, and several lanes may have read one block */
                }
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    units[part * KEYS + key + i * WARP_CELLS] = blocks[i].round_key(squares[i], shifts[i]);
                    blocks[i].template store<KEYS>(smem_tiles, key + i * WARP_CELLS, block);
                }
            } while (++part < parts_of(size));
        });
    }

    /* Leaves the values' f16 numbers in the smem tiles, and their value_scale in the two arrays. */
    template <int KIND, int AT_ONCE>
    METHOD void convert_values(int tile, const char *staging, char *smem_tiles, int *exponents, float *factors) const {
        for_each_cell<KIND, AT_ONCE>(tile, staging, smem_tiles, [&](int key, const auto &cells) {
            constexpr int COUNT = sizeof cells / sizeof cells[0];
            int shifts[COUNT];
            uint32_t largest[COUNT] = {};
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                shifts[i] = cells[i].shift(0, parts_of(size));
            }
#pragma unroll 1
            for (int part = 0; part < parts_of(size); part++) {
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    const cell_block block = cells[i].read(block_in_row(part, size), shifts[i]);
                    largest[i] = max(largest[i], block.largest());
                    if (KIND != LS_F16) {
                        block.store<KEYS>(smem_tiles, key + i * WARP_CELLS, block_in_row(part, size));
                    }
                }
            }
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                largest[i] = largest_of_cell(largest[i]);
            }
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                tile_notes{nullptr, exponents, factors}.note_values(key + i * WARP_CELLS, largest[i], shifts[i]);
            }
        });
    }
};

#endif
