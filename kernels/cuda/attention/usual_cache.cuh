/* Loads and converts the usual KV caches for decode attention, with sizes that are known at compile time: f16 or q8_0,
 * in whole tiles of cells that follow one another. A warp takes eight keys and their values. In a tile of 32 keys two
 * warps share those: one takes the first parts of the keys, and the other the rest and the values. */
#ifndef LS_CUDA_ATTENTION_USUAL_CACHE_CUH
#define LS_CUDA_ATTENTION_USUAL_CACHE_CUH

#include "kernels/cuda/attention/cache.cuh"

template <int KEYS, int TYPE, int K_SIZE_, int V_SIZE_> struct usual_reader {
    static constexpr int K_SIZE = K_SIZE_, V_SIZE = V_SIZE_;
    static constexpr int PASS = WARP / SMEM_TILE_VEC16S; /* the cells of one cp.async */
    static constexpr int SMEM_TILE_BYTES = KEYS * SMEM_TILE_ROW;
    static constexpr int SHARE =
        SMEM_TILE_ROW / 2 / ls_block_elements(TYPE) * ls_block_bytes(TYPE); /* of a cell's bytes, in one smem tile */
    static constexpr int K_SMEM_TILES = K_SIZE * 2 / SMEM_TILE_ROW;
    static constexpr int V_SMEM_TILES = V_SIZE * 2 / SMEM_TILE_ROW;
    static constexpr int K_PARTS = (K_SIZE + LS_HEAD_PART - 1) / LS_HEAD_PART;
    static constexpr int V_PARTS = (V_SIZE + LS_HEAD_PART - 1) / LS_HEAD_PART;
    static constexpr int FIRST_PARTS = KEYS == 64 ? 0 : TYPE != LS_F16 ? K_PARTS : K_PARTS > 2 ? 3 : 1;
    static_assert(KEYS == 32 || KEYS == 64, "eight warps share a tile");

    const ls_attention_args &args;
    int warp = warp_index();
    const char *keys, *values; /* at the first vec16 that this lane copies */
    int skew;                  /* the remainder of the cells' addresses by 16 */

    METHOD usual_reader(const ls_attention_args &all, ls_query_tile at) : args(all) {
        keys = ls_row_at(&args.k, copied_key(), at.kv_head, at.stream);
        skew = TYPE == LS_F16 ? 0 : low_bits(keys, VEC16 - 1);
        keys += vec16() * VEC16 - skew;
        values = ls_row_at(&args.v, copied_key(), at.kv_head, at.stream) + (vec16() * VEC16 - skew);
    }

    METHOD bool takes_first_parts() const {
        return KEYS == 32 && warp < 4;
    }

    METHOD int warp_key() const {
        return (warp & (KEYS / WARP_CELLS - 1)) * WARP_CELLS;
    }

    METHOD int copied_key() const {
        return warp_key() + lane_index() / SMEM_TILE_VEC16S;
    }

    static METHOD int vec16() {
        return lane_index() % SMEM_TILE_VEC16S;
    }

    METHOD bool is_copied() const {
        return true;
    }

    static METHOD const char *cell(const char *first, const ls_view &cache, int tile, int pass) {
        return first + static_cast<int64_t>(tile * KEYS + pass * PASS) * static_cast<int>(cache.nb[1]);
    }

    template <int SMEM_TILES> METHOD void prefetch_cells(const char *first, const ls_view &cache, int tile) const {
        constexpr int STEP = 64;
#pragma unroll
        for (int at = 0; at < SMEM_TILES * SHARE; at += SMEM_TILE_VEC16S * STEP) {
            if (at + vec16() * STEP < SMEM_TILES * SHARE) {
                prefetch_l2(cell(first, cache, tile, 0) + at + vec16() * (STEP - VEC16));
                prefetch_l2(cell(first, cache, tile, 1) + at + vec16() * (STEP - VEC16));
            }
        }
    }

    METHOD void prefetch(int tile) const {
        if (KEYS == 64 || takes_first_parts()) {
            prefetch_cells<K_SMEM_TILES>(keys, args.k, tile);
        }
        if (!takes_first_parts()) {
            prefetch_cells<V_SMEM_TILES>(values, args.v, tile);
        }
    }

    template <int FIRST, int END>
    METHOD void copy_cells(const char *first, const ls_view &cache, int tile, uint32_t smem_tiles) const {
#pragma unroll
        for (int pass = 0; pass < WARP_CELLS / PASS; pass++) {
            const char *from = cell(first, cache, tile, pass);
            const int key = copied_key() + pass * PASS;
            const uint32_t to = smem_tiles + (TYPE == LS_F16 ? smem_tile_offset(KEYS, key, vec16())
                                                             : staged_offset(key) + vec16() * VEC16);
#pragma unroll
            for (int i = FIRST; i < END; i++) {
                if constexpr (TYPE == LS_F16) {
                    cp_async(to + i * SMEM_TILE_BYTES, from + i * SHARE);
                } else if (vec16() * VEC16 < ((skew + i * SHARE) & (VEC16 - 1)) + SHARE) {
                    cp_async(to + i * SMEM_TILE_BYTES, from + ((skew + i * SHARE) & -VEC16));
                }
            }
        }
    }

    METHOD void copy(int tile, uint32_t stage) const {
        if (takes_first_parts()) {
            copy_cells<0, FIRST_PARTS * PART_SMEM_TILES>(keys, args.k, tile, stage);
        } else {
            copy_cells<FIRST_PARTS * PART_SMEM_TILES, K_SMEM_TILES>(keys, args.k, tile, stage);
            copy_cells<0, V_SMEM_TILES>(values, args.v, tile, stage + K_SMEM_TILES * SMEM_TILE_BYTES);
        }
    }

    template <int SIZE> METHOD auto source(const char *smem_tiles, int key) const {
        if constexpr (TYPE == LS_F16) {
            return copied_cell<KEYS>{smem_tiles, key};
        } else {
            return staged_cell<TYPE, KEYS>{smem_tiles + staged_offset(key), SIZE, skew};
        }
    }

    template <int SIZE> static METHOD int block_in(int part) {
        return (part + 1) * LS_HEAD_PART <= SIZE ? block_of_lane(part) : block_in_row(part, SIZE);
    }

    /* Takes the parts of the keys from FIRST up to END, and the first VALUE_PARTS of the values. */
    template <int FIRST, int END, int VALUE_PARTS, typename Work>
    METHOD void convert_parts(char *stage, tile_notes notes, Work meanwhile) const {
        constexpr int STEPS = END - FIRST > VALUE_PARTS ? END - FIRST : VALUE_PARTS;
        char *value_tiles = stage + K_SMEM_TILES * SMEM_TILE_BYTES;
        const int key = warp_key() + lane_index() % WARP_CELLS;
        const auto key_cell = source<K_SIZE>(stage, key);
        const auto value_cell = source<V_SIZE>(value_tiles, key);
        const int value_shift = VALUE_PARTS ? value_cell.shift(0, VALUE_PARTS) : 0;
        uint32_t largest = 0;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int part = FIRST + step;
            const int key_shift = part < END ? key_cell.shift(part, part + 1) : 0;
            cell_block of_key = part < END ? key_cell.read(block_in<K_SIZE>(part), key_shift) : cell_block();
            const cell_block of_values =
                step < VALUE_PARTS ? value_cell.read(block_in<V_SIZE>(step), value_shift) : cell_block();
            __syncwarp(); /* a lane's stores replace what others have read */
            if (step < VALUE_PARTS) {
                largest = max(largest, of_values.largest());
                if (TYPE != LS_F16) {
                    of_values.store<KEYS>(value_tiles, key, block_in<V_SIZE>(step));
                }
            }
            if (step == VALUE_PARTS - 1) {
                largest = largest_of_cell(largest);
            }
            if (part < END) {
                const float squares =
                    of_key.squares((part + 1) * LS_HEAD_PART <= K_SIZE || block_of_lane(part) * LS_GROUP < K_SIZE);
                if (step == STEPS - 1) {
                    meanwhile();
                }
                notes.units[part * KEYS + key] = of_key.round_key(squares, key_shift);
                of_key.store<KEYS>(stage, key, block_in<K_SIZE>(part));
            }
        }
        if (VALUE_PARTS) {
            notes.note_values(key, largest, value_shift);
        }
    }

    /* As cache_reader's. With 64 keys, it calls meanwhile() once it has read all that it needs. */
    template <typename Work> METHOD void convert(char *stage, tile_notes notes, Work meanwhile) const {
        __syncwarp();
        if (takes_first_parts()) {
            convert_parts<0, FIRST_PARTS, 0>(stage, notes, meanwhile);
        } else {
            convert_parts<FIRST_PARTS, K_PARTS, V_PARTS>(stage, notes, meanwhile);
        }
    }
};

#endif
