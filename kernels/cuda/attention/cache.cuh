/* One warpgroup loads a tile of keys or values from the KV cache into f16 smem tiles, and converts it there. Aligned f16
 * and quantized cells are copied first, and other floats are read where they lie. A warp converts the cells that it has
 * copied, in place, so it never waits for another. */
#ifndef LS_CUDA_ATTENTION_CACHE_CUH
#define LS_CUDA_ATTENTION_CACHE_CUH

#include "kernels/cuda/attention/stored_cell.cuh"
#include "kernels/cuda/common/launch.cuh"

/* Stands for LS_VALUES_NOT_FINITE in a tile's notes. It lifts a weight far above that of any sound key. */
constexpr int NOTED_NOT_FINITE = 1 << 23;

/* The block of a row of the smem tiles that this lane takes. Lanes past the end take the last one again. */
DEVICE int block_in_row(int part, int size) {
    return min(block_of_lane(part), vec16s_of(size) / BLOCK_VEC16S - 1);
}

/* LANES neighbouring threads prefetch a cell to L2. */
template <int LANES> DEVICE void prefetch_cell(const char *cell, int bytes) {
    constexpr int STEP = LANES * 64;
    const int first = static_cast<int>(threadIdx.x % LANES) * 64;
    prefetch_l2(cell + min(first, bytes - 1));
    prefetch_l2(cell + min(first + STEP, bytes - 1));
#pragma unroll 1
    for (int at = 2 * STEP; __builtin_expect(at < bytes, 0); at += STEP) {
        prefetch_l2(cell + min(first + at, bytes - 1));
    }
}

/* An f16 cell that has been copied to a row of the smem tiles. */
template <int KEYS> struct copied_cell {
    const char *smem_tiles;
    int row;

    METHOD int shift(int, int) const {
        return 0;
    }

    METHOD cell_block read(int block, int) const {
        const int first = smem_tile_offset(KEYS, row, block * BLOCK_VEC16S);
        cell_block out;
#pragma unroll
        for (int i = 0; i < BLOCK_VEC16S; i++) {
            out.set(i, *reinterpret_cast<const uint4 *>(smem_tiles + (first ^ i * VEC16)));
        }
        return out;
    }
};

/* Where converting a tile leaves what it finds. Keys have a unit for each part, as [part][key], and values have their
 * value_scale. */
struct tile_notes {
    float *units;
    int *exponents;
    float *value_factors;

    METHOD void note_values(int key, uint32_t largest, int shift) const {
        const value_scale scale(largest, shift);
        exponents[key] = scale.exponent == LS_VALUES_NOT_FINITE ? NOTED_NOT_FINITE : scale.exponent;
        value_factors[key] = scale.factor;
    }
};

/* Reads one head of a cache. A key past the last reads the last cell again, and counts as masked. */
template <int KEYS> struct cache_reader {
    static constexpr int WARP_KEYS = KEYS / 4 < WARP_CELLS ? WARP_CELLS : KEYS / 4; /* so some warps may have none */
    static constexpr int PASS = WARP / SMEM_TILE_VEC16S;                            /* the cells of one cp.async */
    static constexpr int PASSES = WARP_KEYS / PASS;
    static constexpr int SMEM_TILE_BYTES = KEYS * SMEM_TILE_ROW;
    static constexpr int OTHER_KIND = -1;

    const kernel_context &ctx;
    const ls_attention_args &args;
    bool of_values;
    const ls_view &view = of_values ? args.v : args.k;
    int stream;
    const char *head;
    int kind = kind_of(view, head);
    int plain_tiles = args.lists.cells || view.nb[1] % VEC16 ? 0 : static_cast<int>(view.ne[1]) / KEYS;
    int cell_bytes = static_cast<int>(view.nb[0]) * (ls_is_quantized(kind) ? size() / LS_GROUP : size());

    METHOD cache_reader(const kernel_context &context, const ls_attention_args &all, bool takes_values,
                        ls_query_tile at)
        : ctx(context), args(all), of_values(takes_values), stream(at.stream),
          head(ls_row_at(&view, 0, at.kv_head, at.stream)) {}

    static METHOD int thread() {
        return static_cast<int>(threadIdx.x % WARPGROUP);
    }

    static METHOD int warp_key() {
        return thread() / WARP * WARP_KEYS;
    }

    static METHOD bool has_cells() {
        return 4 * WARP_KEYS == KEYS || warp_key() < KEYS;
    }

    METHOD int size() const {
        return static_cast<int>(view.ne[0]);
    }

    METHOD bool is_copied() const {
        return kind == LS_F16 || ls_is_quantized(kind);
    }

    /* Whether the tile's cells all exist and follow one another, so that their addresses take one addition each. */
    METHOD bool is_plain(int tile) const {
        return __builtin_expect(tile < plain_tiles, 1);
    }

    METHOD const char *cell(int tile, int key) const {
        const int last = static_cast<int>(view.ne[1]) - 1;
        return head +
               ls_cell_of_key(&args.lists, stream, min(tile * KEYS + key, last), &ctx.trace->bad_index, ctx.tag) *
                   view.nb[1];
    }

    /* Prefetches a tile to L2. Unless the cells are listed, this may run before pdl_wait. */
    METHOD void prefetch(int tile) const {
        const int key = thread() / (WARPGROUP / KEYS);
        prefetch_cell<WARPGROUP / KEYS>(is_plain(tile) ? head + (tile * KEYS + key) * view.nb[1] : cell(tile, key),
                                        cell_bytes);
    }

    /* Starts the warp's copies. Eight lanes take a cell, so that an instruction asks for whole lines. */
    METHOD void copy(int tile, uint32_t smem_tiles) const {
        const int key = warp_key() + lane_index() / SMEM_TILE_VEC16S;
        if (!has_cells() || !is_copied()) {
            return;
        }
        const char *cells[PASSES];
        if (is_plain(tile)) {
            cells[0] = head + (tile * KEYS + key) * view.nb[1];
#pragma unroll
            for (int pass = 1; pass < PASSES; pass++) {
                cells[pass] = cells[pass - 1] + PASS * view.nb[1];
            }
        } else {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                cells[pass] = cell(tile, key + pass * PASS);
            }
        }
        kind == LS_F16 ? copy_f16(cells, key, smem_tiles) : stage_blocks(cells, key, smem_tiles);
    }

    static METHOD int copied_offset(int key, int pass) {
        return (smem_tile_offset(KEYS, key, lane_index() % SMEM_TILE_VEC16S) ^ pass % 2 * PASS * VEC16) +
               pass * PASS * SMEM_TILE_ROW;
    }

    METHOD void copy_f16(const char *(&cells)[PASSES], int key, uint32_t smem_tiles) const {
#pragma unroll 1
        for (int at = lane_index() % SMEM_TILE_VEC16S * VEC16; at < vec16s_of(size()) * VEC16; at += SMEM_TILE_ROW) {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                cp_async_or_zeros(smem_tiles + copied_offset(key, pass), cells[pass] + at, at >= cell_bytes);
            }
            smem_tiles += SMEM_TILE_BYTES;
        }
    }

    /* Copies start and end at multiples of 16, so they may read up to 14 bytes of a neighbour or of padding. */
    METHOD void stage_blocks(const char *(&cells)[PASSES], int key, uint32_t smem_tiles) const {
        const int pair_bytes = SMEM_TILE_BLOCKS * static_cast<int>(view.nb[0]);
        const int mine = lane_index() % SMEM_TILE_VEC16S * VEC16;
        uint32_t to = smem_tiles + staged_offset(key) + mine;
#pragma unroll 1
        for (int at = 0; at < cell_bytes; at += pair_bytes, to += SMEM_TILE_BYTES) {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                const int skipped = mine - ((low_bits(cells[pass], VEC16 - 1) + at) & (VEC16 - 1));
                if (skipped < min(pair_bytes, cell_bytes - at)) {
                    cp_async(to + staged_offset(pass * PASS), cells[pass] + (at + skipped));
                }
            }
        }
    }

    /* One of the tile's cells, once its copies have landed. */
    template <int KIND> METHOD auto source(int tile, int key, const char *smem_tiles) const {
        if constexpr (KIND == LS_F16) {
            return copied_cell<KEYS>{smem_tiles, key};
        } else if constexpr (ls_block_elements(KIND) > 1) {
            const int skew = low_bits(is_plain(tile) ? head : cell(tile, key), VEC16 - 1);
            return staged_cell<KIND, KEYS>{smem_tiles + staged_offset(key), size(), skew};
        } else {
            return float_cell<KIND>{cell(tile, key), size(), static_cast<int>(view.type)};
        }
    }

    /* Reads this lane's block of a part, in cells that lie WARP_CELLS apart. The parts of values share one shift. */
    template <int KIND, int COUNT>
    METHOD void read(int tile, int key, int part, const char *smem_tiles, int (&shifts)[COUNT],
                     cell_block (&blocks)[COUNT]) const {
        if constexpr (KIND == OTHER_KIND) {
            with_cache_kind(kind, [&](auto of) INLINED {
                if constexpr (of.KIND != LS_F16 && of.KIND != LS_Q8_0) {
                    read<of.KIND>(tile, key, part, smem_tiles, shifts, blocks);
                }
            });
        } else {
            decltype(source<KIND>(tile, key, smem_tiles)) cells[COUNT];
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                cells[i] = source<KIND>(tile, key + i * WARP_CELLS, smem_tiles);
            }
            if (part == 0 || !of_values) {
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    shifts[i] = cells[i].shift(part, of_values ? parts_of(size()) : part + 1);
                }
            }
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                blocks[i] = cells[i].read(block_in_row(part, size()), shifts[i]);
            }
        }
    }

    template <int KIND, int COUNT>
    METHOD void convert_cells(int tile, int key, char *smem_tiles, tile_notes notes) const {
        int shifts[COUNT] = {};
        uint32_t largest[COUNT] = {};
        int part = 0;
#pragma unroll 1
        do {
            cell_block blocks[COUNT];
            read<KIND>(tile, key, part, smem_tiles, shifts, blocks);
            __syncwarp(); /* a lane's stores replace what others have read */
            if (of_values) {
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    largest[i] = max(largest[i], blocks[i].largest());
                }
            } else {
                float squares[COUNT];
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    squares[i] = blocks[i].squares(block_of_lane(part) * LS_GROUP < size());
                }
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    notes.units[part * KEYS + key + i * WARP_CELLS] = blocks[i].round_key(squares[i], shifts[i]);
                }
            }
            if (KIND != LS_F16 || !of_values) {
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    blocks[i].template store<KEYS>(smem_tiles, key + i * WARP_CELLS, block_in_row(part, size()));
                }
            }
        } while (++part < parts_of(size()));
        if (of_values) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                notes.note_values(key + i * WARP_CELLS, largest_of_cell(largest[i]), shifts[i]);
            }
        }
    }

    /* A lane takes up to AT_ONCE cells at a time, so that their latencies overlap. */
    template <int KIND, int AT_ONCE> METHOD void convert_as(int tile, char *smem_tiles, tile_notes notes) const {
        constexpr int COUNT = AT_ONCE * WARP_CELLS < WARP_KEYS ? AT_ONCE : WARP_KEYS / WARP_CELLS;
#pragma unroll 1
        for (int done = 0; done < WARP_KEYS; done += COUNT * WARP_CELLS) {
            convert_cells<KIND, COUNT>(tile, warp_key() + done + lane_index() % WARP_CELLS, smem_tiles, notes);
        }
    }

    /* Leaves the keys' integers, or the values' f16 numbers, in the smem tiles. The warp's copies must have landed. The
     * two usual kinds of cache have code of their own. */
    METHOD void convert(int tile, char *smem_tiles, tile_notes notes) const {
        __syncwarp();
        if (!has_cells()) {
            return;
        }
        if (__builtin_expect(kind == LS_F16, 1)) {
            convert_as<LS_F16, 2>(tile, smem_tiles, notes);
        } else if (kind == LS_Q8_0) {
            convert_as<LS_Q8_0, 2>(tile, smem_tiles, notes);
        } else {
            convert_as<OTHER_KIND, 1>(tile, smem_tiles, notes);
        }
    }
};

#endif
