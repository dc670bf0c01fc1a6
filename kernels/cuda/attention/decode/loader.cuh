/* How decode attention fills its stages with keys and values, and converts them there. A warp converts the cells that it
 * has copied, so it never waits for another. Every card copies with cp.async, but for Turing, whose copies go through
 * registers. */
#ifndef LS_CUDA_ATTENTION_DECODE_LOADER_CUH
#define LS_CUDA_ATTENTION_DECODE_LOADER_CUH

#include "kernels/cuda/attention/decode/usual_cells.cuh"

/* Reads any cache. One warpgroup takes the keys, and the other the values. */
template <typename Shape> struct any_reader {
    static constexpr int KEYS = Shape::KEYS;
    static_assert(Shape::THREADS == 2 * WARPGROUP, "see ls_has_decode_kernel");

    const kernel_context &ctx;
    const decode_block<Shape> &block;
    bool of_values = warp_index() >= Shape::WARPS / 2;

    METHOD cache_reader<KEYS> cache() const {
        return {ctx, block.args, of_values, block.shared.at};
    }

    /* Of this warpgroup's cells in a stage. */
    METHOD int offset() const {
        return of_values ? block.key_bytes() : 0;
    }

    /* Floats of 32 bits and bf16 are read where they lie. */
    METHOD bool is_copied() const {
        const auto copies = [](int64_t type) { return type != LS_F32 && type != LS_BF16; };
        return copies(block.args.k.type) && copies(block.args.v.type);
    }

    METHOD void prefetch(int tile) const {
        cache().prefetch(tile);
    }

    METHOD void copy(int tile, uint32_t stage) const {
        cache().copy(tile, stage + offset());
    }

    METHOD void convert(int tile, char *stage, int buffer) const {
        value_notes<Shape> &notes = block.shared.notes[buffer];
        cache().convert(tile, stage + offset(), {block.units(buffer), notes.exponents, notes.factors});
    }
};

/* Reads a usual cache. A warp takes 8 or 16 keys and their values. Where there are too few keys for that, two warps
 * share eight: one takes the first parts of the keys, and the other the rest and the values. A key past the last reads
 * the last cell again, and counts as masked. */
template <typename Shape> struct usual_reader {
    static constexpr int KEYS = Shape::KEYS, TYPE = Shape::TYPE;
    using key_cell = usual_cell<TYPE, KEYS, Shape::K_SIZE>;
    using value_cell = usual_cell<TYPE, KEYS, Shape::V_SIZE>;
    static constexpr bool IS_SHARED = KEYS < Shape::WARPS * WARP_CELLS;
    static constexpr int WARP_KEYS = IS_SHARED ? WARP_CELLS : KEYS / Shape::WARPS;
    static constexpr int PASS = WARP / SMEM_TILE_VEC16S; /* the cells of one cp.async */
    static constexpr int SMEM_TILE_BYTES = KEYS * SMEM_TILE_ROW;
    /* The bytes of a cell that go to one smem tile. */
    static constexpr int SHARE = SMEM_TILE_ROW / 2 / ls_block_elements(TYPE) * ls_block_bytes(TYPE);
    static constexpr int K_SMEM_TILES = ls_smem_tiles_of(Shape::K_SIZE), V_SMEM_TILES = ls_smem_tiles_of(Shape::V_SIZE);
    static constexpr int FIRST_PARTS = !IS_SHARED ? 0 : TYPE == LS_F16 && key_cell::PARTS > 2 ? 3 : key_cell::PARTS;

    const kernel_context &ctx;
    const decode_block<Shape> &block;
    int warp = warp_index();
    int skew = TYPE == LS_F16 ? 0 : low_bits(block.shared.heads[0], VEC16 - 1); /* of every cell's address */

    METHOD int vec16() const {
        return block.lane() % SMEM_TILE_VEC16S;
    }

    METHOD bool takes_first_parts() const {
        return IS_SHARED && warp < Shape::WARPS / 2;
    }

    METHOD int warp_key() const {
        return warp * WARP_KEYS & (KEYS - 1);
    }

    METHOD int copied_key(int pass) const {
        return warp_key() + block.lane() / SMEM_TILE_VEC16S + pass * PASS;
    }

    METHOD bool is_copied() const {
        return true;
    }

    /* Calls visit(pass, key, values) with this lane's addresses in each of its cells of a tile. */
    template <typename Visitor> METHOD void for_each_cell(int tile, Visitor visit) const {
        const char *keys = block.shared.heads[0] + (vec16() * VEC16 - skew);
        const char *values = block.shared.heads[1] + (vec16() * VEC16 - skew);
        uint32_t cells[WARP_KEYS / PASS];
#pragma unroll
        for (int pass = 0; pass < WARP_KEYS / PASS; pass++) {
            cells[pass] = min(tile * KEYS + copied_key(pass), block.key_count() - 1);
        }
        if (__builtin_expect(block.args.lists.cells != nullptr, 0)) {
            uint32_t is_bad = 0; /* a store between the loads would make each wait for the one before */
#pragma unroll
            for (uint32_t &cell : cells) {
                cell = ls_listed_cell(&block.args.lists, block.shared.at.stream, static_cast<int>(cell), &is_bad);
            }
            if (is_bad) {
                ctx.trace->bad_index = ctx.tag;
            }
        }
#pragma unroll
        for (int pass = 0; pass < WARP_KEYS / PASS; pass++) {
            visit(pass, keys + uint64_t{cells[pass]} * static_cast<uint32_t>(block.args.k.nb[1]),
                  values + uint64_t{cells[pass]} * static_cast<uint32_t>(block.args.v.nb[1]));
        }
    }

    template <int SMEM_TILES> METHOD void prefetch_cell(const char *first) const {
        constexpr int BYTES = SMEM_TILES * SHARE;
#pragma unroll
        for (int at = 0; at < BYTES; at += SMEM_TILE_VEC16S * L2_FETCH) {
            prefetch_l2_if(at + vec16() * L2_FETCH < BYTES + skew, first + at + vec16() * (L2_FETCH - VEC16));
        }
    }

    METHOD void prefetch(int tile) const {
        for_each_cell(tile, [&](int, const char *key, const char *of_key) INLINED {
            if (!IS_SHARED || takes_first_parts()) {
                prefetch_cell<K_SMEM_TILES>(key);
            }
            if (!takes_first_parts()) {
                prefetch_cell<V_SMEM_TILES>(of_key);
            }
        });
    }

    template <int FIRST, int END> METHOD void copy_cell(const char *from, int pass, uint32_t smem_tiles) const {
        const int key = copied_key(0);
        const uint32_t to =
            smem_tiles + (TYPE == LS_F16 ? (smem_tile_offset(KEYS, key, vec16()) ^ pass % 2 * PASS * VEC16) +
                                               pass * PASS * SMEM_TILE_ROW
                                         : staged_offset(key) + staged_offset(pass * PASS) + vec16() * VEC16);
#pragma unroll
        for (int i = FIRST; i < END; i++) {
            const int start = skew + i * SHARE;
            const bool exists = TYPE == LS_F16 || vec16() * VEC16 < (start & (VEC16 - 1)) + SHARE;
            cp_async_if(exists, to + i * SMEM_TILE_BYTES, from + (start & -VEC16));
        }
    }

    METHOD void copy(int tile, uint32_t stage) const {
        if (takes_first_parts()) {
            for_each_cell(tile, [&](int pass, const char *key, const char *)
                                    INLINED { copy_cell<0, FIRST_PARTS * PART_SMEM_TILES>(key, pass, stage); });
        } else {
            for_each_cell(tile, [&](int pass, const char *key, const char *of_key) INLINED {
                copy_cell<FIRST_PARTS * PART_SMEM_TILES, K_SMEM_TILES>(key, pass, stage);
                copy_cell<0, V_SMEM_TILES>(of_key, pass, stage + K_SMEM_TILES * SMEM_TILE_BYTES);
            });
        }
    }

    METHOD void convert(int, char *stage, int buffer) const {
        constexpr int COUNT = WARP_KEYS / WARP_CELLS;
        key_cell key_cells[COUNT];
        value_cell value_cells[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int key = warp_key() + i * WARP_CELLS + block.lane() / CELL_LANES;
            key_cells[i] = {stage, key, skew, block.lane()};
            value_cells[i] = {stage + K_SMEM_TILES * SMEM_TILE_BYTES, key, skew, block.lane()};
        }
        __syncwarp();
        if (takes_first_parts()) {
#pragma unroll
            for (int part = 0; part < FIRST_PARTS; part++) {
                convert_keys(key_cells, part, block.units(buffer) + part * KEYS);
            }
        } else {
            /* No branch comes between measuring the values and the first part, so each hides the other's latencies. */
            value_converter<value_cell, COUNT> values(value_cells);
#pragma unroll
            for (int part = FIRST_PARTS; part < key_cell::PARTS; part++) {
                convert_keys(key_cells, part, block.units(buffer) + part * KEYS);
            }
            values.finish(block.shared.notes[buffer]);
        }
    }
};

template <typename Shape>
using decode_reader = std::conditional_t<Shape::IS_USUAL, usual_reader<Shape>, any_reader<Shape>>;

/* A warp's copies, which run ahead of the turns. Each turn's are one cp.async group. */
template <typename Shape> struct decode_loader {
    static constexpr bool MAY_PREFETCH = ls_exposes_lone_stage(Shape::ROWS, Shape::VALUES);

    const decode_block<Shape> &block;
    const decode_reader<Shape> &reader;
    int turns;
    /* The turns whose copies have been started when a turn begins, itself included. */
    int ahead = block.args.stages - Shape::WGMMA;

    METHOD int tile_of(int turn) const {
        return block.tile_at(block.shared.listed[turn] >> 1);
    }

    /* Where the copies alone cannot hide the latency of memory, the tile after them goes to L2. */
    METHOD void fill(int turn, char *stage) const {
        if (turn < turns) {
            reader.copy(tile_of(turn), shared_address(stage));
        }
        cp_async_commit();
        if (((MAY_PREFETCH && block.launch.prefetches) || !reader.is_copied() || !HAS_CP_ASYNC) && turn + 1 < turns) {
            reader.prefetch(tile_of(turn + 1));
        }
    }

    METHOD void start() const {
#pragma unroll 1
        for (int stage = 0; stage < ahead; stage++) {
            fill(stage, block.keys_in(stage));
        }
    }

    METHOD void wait() const {
        static_assert(LS_MOST_DECODE_STAGES == 3, "the instruction takes a constant");
        if (ahead == 1) {
            cp_async_wait<0>();
        } else if (Shape::WGMMA || ahead == 2) {
            cp_async_wait<1>();
        } else {
            cp_async_wait<2>();
        }
    }
};

#endif
