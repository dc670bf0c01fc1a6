/* Fills a stage of online-softmax attention with the f16 numbers of a tile of keys and their values. A warp copies eight
 * cells at a time, and later prepares the same ones in place, so it never waits for another. */
#ifndef LS_CUDA_ATTENTION_ONLINE_CELLS_CUH
#define LS_CUDA_ATTENTION_ONLINE_CELLS_CUH

#include "kernels/cuda/attention/cache.cuh"
#include "kernels/cuda/attention/online_block.cuh"

template <typename Tile> struct online_cells {
    static constexpr int KEYS = Tile::KEYS;
    static constexpr int PASS = WARP / SMEM_TILE_VEC16S; /* the cells of one cp.async */
    static constexpr int SMEM_TILE_ELEMENTS = SMEM_TILE_ROW / 2;

    const kernel_context &ctx;
    const online_block &block;
    const ls_attention_args &args = block.args;
    const char *keys = ls_row_at(&args.k, 0, block.at.kv_head, block.at.stream);
    const char *values = ls_row_at(&args.v, 0, block.at.kv_head, block.at.stream);

    METHOD bool is_f16() const {
        return static_cast<int>(args.k.type) == LS_F16;
    }

    /* Calls work(first) for each eight cells of a tile that are this warp's. */
    template <typename Work> METHOD void for_own_cells(Work work) const {
#pragma unroll 1
        for (int first = block.warp * WARP_CELLS; first < KEYS; first += block.warps() * WARP_CELLS) {
            work(first);
        }
    }

    static METHOD const char *cell_in(const char *head, const ls_view &cache, int cell) {
        return head + static_cast<uint64_t>(static_cast<unsigned>(cell)) * static_cast<unsigned>(cache.nb[1]);
    }

    /* A key past the last reads the last cell again, and counts as masked. */
    METHOD int cell_of(int key) const {
        return ls_cell_of_key(&args.lists, block.at.stream, min(key, static_cast<int>(args.k.ne[1]) - 1),
                              &ctx.trace->bad_index, ctx.tag);
    }

    /* Prefetches a tile to L2. Unless the cells are listed, this may run before pdl_wait. */
    METHOD void prefetch(int tile) const {
        const int block_bytes = is_f16() ? 2 * LS_GROUP : ls_block_bytes(LS_Q8_0);
        for_own_cells([&](int first) INLINED {
            const int cell = cell_of(tile * KEYS + first + lane_index() / PART_BLOCKS);
            prefetch_cell<PART_BLOCKS>(cell_in(keys, args.k, cell), Tile::K_SIZE / LS_GROUP * block_bytes);
            prefetch_cell<PART_BLOCKS>(cell_in(values, args.v, cell), Tile::V_SIZE / LS_GROUP * block_bytes);
        });
    }

    template <int SIZE> static METHOD void copy_f16(const char *cell, int key, int vec16, uint32_t smem_tiles) {
#pragma unroll
        for (int i = 0; i < SIZE / SMEM_TILE_ELEMENTS; i++) {
            cp_async(smem_tiles + smem_tile_offset(KEYS, key, vec16) + i * Tile::SMEM_TILE_BYTES,
                     cell + vec16 * VEC16 + i * SMEM_TILE_ROW);
        }
    }

    /* Copies a q8_0 cell to where a staged_cell reads it. */
    template <int SIZE> static METHOD void stage_blocks(const char *cell, int key, int vec16, uint32_t smem_tiles) {
        constexpr int BYTES = SMEM_TILE_BLOCKS * ls_block_bytes(LS_Q8_0);
#pragma unroll
        for (int i = 0; i < SIZE / SMEM_TILE_ELEMENTS; i++) {
            const int skew = low_bits(cell + i * BYTES, VEC16 - 1);
            cp_async_if(vec16 * VEC16 < skew + BYTES,
                        smem_tiles + staged_offset(key) + vec16 * VEC16 + i * Tile::SMEM_TILE_BYTES,
                        cell + i * BYTES + (vec16 * VEC16 - skew));
        }
    }

    /* Starts the warp's copies. Eight lanes take a cell, so that an instruction asks for whole lines. */
    METHOD void copy(int tile, uint32_t stage) const {
        const int lane = fresh_lane_index();
        const int vec16 = lane % SMEM_TILE_VEC16S;
        for_own_cells([&](int first) INLINED {
            const int key = first + lane / SMEM_TILE_VEC16S;
            int cells[] = {tile * KEYS + key, tile * KEYS + key + PASS};
            if (__builtin_expect(tile >= block.layout.plain_tiles, 0)) {
                cells[0] = cell_of(cells[0]), cells[1] = cell_of(cells[1]);
            }
            if (__builtin_expect(is_f16(), 1)) {
#pragma unroll
                for (int i = 0; i < WARP_CELLS / PASS; i++) {
                    const int row = key + i * PASS;
                    copy_f16<Tile::K_SIZE>(cell_in(keys, args.k, cells[i]), row, vec16, stage);
                    copy_f16<Tile::V_SIZE>(cell_in(values, args.v, cells[i]), row, vec16, stage + Tile::KEY_BYTES);
                }
                return;
            }
#pragma unroll
            for (int i = 0; i < WARP_CELLS / PASS; i++) {
                const int row = key + i * PASS;
                stage_blocks<Tile::K_SIZE>(cell_in(keys, args.k, cells[i]), row, vec16, stage);
                stage_blocks<Tile::V_SIZE>(cell_in(values, args.v, cells[i]), row, vec16, stage + Tile::KEY_BYTES);
            }
        });
    }

    template <int SIZE> static METHOD void dequantize(const char *head, int key, char *smem_tiles) {
        const staged_cell<LS_Q8_0, KEYS> cell = {smem_tiles + staged_offset(key), SIZE, low_bits(head, VEC16 - 1)};
#pragma unroll 1
        for (int part = 0; part * LS_HEAD_PART < SIZE; part++) {
            const int number = block_of_lane(part);
            const cell_block numbers = cell.read(number, 0);
            __syncwarp(); /* a lane's stores replace what others have read */
            if (SIZE % LS_HEAD_PART == 0 || number < SIZE / LS_GROUP) {
                numbers.store<KEYS>(smem_tiles, key, number);
            }
        }
    }

    /* A masked key weighs zero, but zero times NaN is NaN. So values that are not finite become zeros, and their key
     * becomes NaN instead, which reaches only the rows that see it. */
    static METHOD void move_nans_to_key(int key, char *stage) {
        const copied_cell<KEYS> cell = {stage + Tile::KEY_BYTES, key};
#pragma unroll 1
        for (int number = block_of_lane(0); number < Tile::V_SIZE / LS_GROUP; number += PART_BLOCKS) {
            if (cell.read(number, 0).largest() >= (LS_F16_MINUS_INFINITY & 0x7FFF)) {
                cell_block().store<KEYS>(stage + Tile::KEY_BYTES, key, number);
                *reinterpret_cast<uint32_t *>(stage + smem_tile_offset(KEYS, key, number)) = ~0U;
            }
        }
    }

    /* Makes the warp's copies, which have landed, ready for the products. A barrier must follow. */
    METHOD void prepare(char *stage, bool is_uneven) const {
        if (__builtin_expect(!is_f16(), 0)) {
            __syncwarp();
            for_own_cells([&](int first) INLINED {
                const int key = first + fresh_lane_index() % WARP_CELLS;
                dequantize<Tile::K_SIZE>(keys, key, stage);
                dequantize<Tile::V_SIZE>(values, key, stage + Tile::KEY_BYTES);
            });
        }
        if (__builtin_expect(is_uneven, 0)) {
            __syncwarp();
            for_own_cells([&](int first) INLINED { move_nans_to_key(first + fresh_lane_index() % WARP_CELLS, stage); });
        }
    }
};

#endif
