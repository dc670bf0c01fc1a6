/* Fills a stage of online-softmax attention with the f16 numbers of a tile. Half of the warps take its keys, and the
 * others its values. A warp prepares the cells that it has copied, in place, so it never waits for another. */
#ifndef LS_CUDA_ATTENTION_ONLINE_CELLS_CUH
#define LS_CUDA_ATTENTION_ONLINE_CELLS_CUH

#include "kernels/cuda/attention/cache.cuh"
#include "kernels/cuda/attention/online_block.cuh"

/* The longest heads that leave registers to dequantize two blocks at once. */
#if __CUDA_ARCH__ / 100 == 10
constexpr int LONGEST_IN_PAIRS = 128;
#else
constexpr int LONGEST_IN_PAIRS = 256;
#endif

template <typename Tile, int TYPE> struct online_cells {
    static constexpr int KEYS = Tile::KEYS;
    static constexpr int WARP_KEYS = 2 * KEYS / Tile::WARPS < WARP_CELLS ? WARP_CELLS : 2 * KEYS / Tile::WARPS;
    static constexpr int PASS = WARP / SMEM_TILE_VEC16S; /* the cells of one cp.async */
    static constexpr int K_SMEM_TILES = Tile::K_SIZE * 2 / SMEM_TILE_ROW;
    static constexpr int V_SMEM_TILES = Tile::V_SIZE * 2 / SMEM_TILE_ROW;
    /* The bytes of a cell for one smem tile. Those of q8_0 start at a multiple of 4, and so always span five vec16s. */
    static constexpr int PIECE = SMEM_TILE_ROW / 2 / ls_block_elements(TYPE) * ls_block_bytes(TYPE);

    const kernel_context &ctx;
    const online_block<Tile> &block;
    bool of_values = block.warp >= Tile::WARPS / 2;
    int warp_key = block.warp % (Tile::WARPS / 2) * WARP_KEYS;
    const ls_view &view = of_values ? block.args.v : block.args.k;
    unsigned pitch = static_cast<unsigned>(view.nb[1]);
    const char *first = ls_row_at(&view, 0, block.at.kv_head, block.at.stream) + vec16() * VEC16; /* for this lane */

    static METHOD int vec16() {
        return lane_index() % SMEM_TILE_VEC16S;
    }

    METHOD int copied_key() const {
        return warp_key + lane_index() / SMEM_TILE_VEC16S;
    }

    METHOD bool has_cells() const {
        return WARP_KEYS * Tile::WARPS == 2 * KEYS || warp_key < KEYS;
    }

    METHOD bool has_smem_tile(int number) const {
        return number < V_SMEM_TILES || !of_values;
    }

    METHOD char *smem_tiles_in(char *stage) const {
        return stage + of_values * Tile::KEY_BYTES;
    }

    METHOD const char *cell_at(int cell) const {
        return first + static_cast<uint64_t>(static_cast<unsigned>(cell)) * pitch;
    }

    /* Prefetches a tile to L2, unless its cells are listed. This may run before pdl_wait. */
    METHOD void prefetch(int tile) const {
#pragma unroll 1
        for (int key = 0; tile < block.layout.plain_tiles && has_cells() && key < WARP_KEYS; key += PASS) {
#pragma unroll
            for (int i = 0; i < V_SMEM_TILES; i++) {
                prefetch_l2_if(vec16() * VEC16 % L2_FETCH == 0, cell_at(tile * KEYS + copied_key() + key) + i * PIECE);
            }
        }
    }

    /* Eight lanes take a cell, so that an instruction asks for whole lines. q8_0 goes where a staged_cell reads it. */
    METHOD void copy_cell(const char *cell, int lane, int pass, uint32_t smem_tiles) const {
        const int key = lane / SMEM_TILE_VEC16S + pass % 2 * PASS;
        const int vec16 = lane % SMEM_TILE_VEC16S;
        const uint32_t to = smem_tiles + (warp_key + pass / 2 * WARP_CELLS) * SMEM_TILE_ROW +
                            (TYPE == LS_F16 ? smem_tile_offset(KEYS, key, vec16) : staged_offset(key) + vec16 * VEC16);
#pragma unroll
        for (int i = 0; i < K_SMEM_TILES; i++) {
            const char *from = cell + i * PIECE;
            if (TYPE == LS_F16 && i < V_SMEM_TILES) {
                cp_async(to + i * Tile::SMEM_TILE_BYTES, from);
            } else {
                cp_async_if(has_smem_tile(i) && vec16 * VEC16 < PIECE, to + i * Tile::SMEM_TILE_BYTES,
                            from - low_bits(from, VEC16 - 1));
            }
        }
    }

    /* Starts the warp's copies. A key past the last reads the last cell again, and counts as masked. */
    METHOD void copy(int tile, char *stage) const {
        const ls_attention_args &args = block.args;
        const uint32_t smem_tiles = shared_address(smem_tiles_in(stage));
        const int lane = fresh_lane_index();
        const int key = tile * KEYS + warp_key + lane / SMEM_TILE_VEC16S;
        if (!has_cells()) {
            return;
        }
        if (__builtin_expect(tile < block.layout.plain_tiles, 1)) {
#pragma unroll
            for (int pass = 0; pass < WARP_KEYS / PASS; pass++) {
                copy_cell(cell_at(key + pass * PASS), lane, pass, smem_tiles);
            }
            return;
        }
        /* Each lane looks up one of the warp's cells. */
        const int wanted = min(tile * KEYS + warp_key + lane % WARP_KEYS, static_cast<int>(args.k.ne[1]) - 1);
        const int found = ls_cell_of_key(&args.lists, block.at.stream, wanted, &ctx.trace->bad_index, ctx.tag);
#pragma unroll
        for (int pass = 0; pass < WARP_KEYS / PASS; pass++) {
            copy_cell(cell_at(__shfl_sync(ALL_LANES, found, lane / SMEM_TILE_VEC16S + pass * PASS)), lane, pass,
                      smem_tiles);
        }
    }

    /* A step takes one part of eight cells. Two steps go together where they can, which hides their latency. */
    METHOD void dequantize(char *smem_tiles) const {
        constexpr int GROUPS = WARP_KEYS / WARP_CELLS;
        constexpr int STEPS = GROUPS * ((Tile::K_SIZE + LS_HEAD_PART - 1) / LS_HEAD_PART);
        constexpr int TOGETHER = STEPS % 2 == 0 && Tile::K_SIZE >= 128 && Tile::K_SIZE <= LONGEST_IN_PAIRS ? 2 : 1;
        const int size = of_values ? Tile::V_SIZE : Tile::K_SIZE;
        const int lane = fresh_lane_index();
        const auto key_of = [&](unsigned step) { return warp_key + step % GROUPS * WARP_CELLS + lane % WARP_CELLS; };
#pragma unroll 1
        for (unsigned step = 0; step < STEPS; step += TOGETHER) {
            cell_block numbers[TOGETHER];
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) {
                const staged_cell<TYPE, KEYS> cell = {smem_tiles + staged_offset(key_of(step + i)), size,
                                                      low_bits(first, VEC16 - 1)};
                numbers[i] = cell.read(block_of_lane((step + i) / GROUPS), 0);
            }
            __syncwarp(); /* a lane's stores replace what others have read */
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) {
                const int number = block_of_lane((step + i) / GROUPS);
                if (Tile::K_SIZE % LS_HEAD_PART == 0 || number < size / LS_GROUP) {
                    numbers[i].template store<KEYS>(smem_tiles, key_of(step + i), number);
                }
            }
        }
    }

    /* A masked key weighs zero, but zero times NaN is NaN. So values that are not finite become zeros, and their key is
     * noted, which spoils only the rows that see it. */
    static METHOD void clear_nans(char *smem_tiles, int key, uint32_t *spoiled) {
        const copied_cell<KEYS> cell = {smem_tiles, key};
        bool is_spoiled = false;
#pragma unroll 1
        for (int part = 0; part * LS_HEAD_PART < Tile::V_SIZE; part++) {
            const int number = block_of_lane(part);
            if (number < Tile::V_SIZE / LS_GROUP &&
                cell.read(number, 0).largest() >= (LS_F16_MINUS_INFINITY & 0x7FFF)) {
                cell_block().store<KEYS>(smem_tiles, key, number);
                is_spoiled = true;
            }
        }
        const uint32_t lanes = __ballot_sync(ALL_LANES, is_spoiled);
        if (lane_index() == 0) {
            reinterpret_cast<uint8_t *>(spoiled)[key / WARP_CELLS] =
                static_cast<uint8_t>(lanes | lanes >> 8 | lanes >> 16 | lanes >> 24);
        }
    }

    /* Makes the warp's copies, which have landed, ready for the products. A barrier must follow. */
    METHOD void prepare(char *stage, int turn, bool is_uneven) const {
        if constexpr (TYPE != LS_F16) {
            __syncwarp();
            if (has_cells()) {
                dequantize(smem_tiles_in(stage));
            }
        }
        if (__builtin_expect(is_uneven && of_values && has_cells(), 0)) {
            __syncwarp();
#pragma unroll 1
            for (int i = 0; i < WARP_KEYS; i += WARP_CELLS) {
                clear_nans(smem_tiles_in(stage), warp_key + i + fresh_lane_index() % WARP_CELLS, block.spoiled(turn));
            }
        }
    }
};

#endif
