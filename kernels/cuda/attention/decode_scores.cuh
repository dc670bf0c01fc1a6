/* The Q.K and softmax of decode attention. They turn a tile of keys into the limbs of their weights, and add to the
 * denominators. A thread holds one row for many keys. The arithmetic is in kernels/numerics/attention.h. */
#ifndef LS_CUDA_ATTENTION_DECODE_SCORES_CUH
#define LS_CUDA_ATTENTION_DECODE_SCORES_CUH

#include "kernels/cuda/attention/decode_shared.cuh"
#include "kernels/cuda/attention/weights.cuh"

template <int ROWS, int KEYS, bool WGMMA> struct decode_scores {
    /* The warps form a grid of row groups and key groups. With few rows and keys, some warps get none. */
    static constexpr int ROW_GROUPS = ROWS / 8;
    static constexpr int EVEN_SHARE = KEYS * ROW_GROUPS / WARPS;
    static constexpr int WARP_KEYS = EVEN_SHARE < 16 ? 16 : EVEN_SHARE;
    static constexpr int COUNT = WARP_KEYS / 4;
    static_assert(!WGMMA || (ROWS == 64 && KEYS == 64), "the limbs of 32 queries fill the rows of a wgmma");
    using tile_scores = row_scores<COUNT>;
    using part_sums = float[2 * COUNT];

    const decode_block<ROWS, KEYS> &block;
    decode_shared<ROWS, KEYS> &shared = block.shared;
    int warp = warp_index();
    int warp_row = warp % ROW_GROUPS * 8;
    int warp_key = warp / ROW_GROUPS * WARP_KEYS;
    int lane = lane_index();
    row_weights weights;

    METHOD int row() const {
        return warp_row + (lane >> 2);
    }

    METHOD int first_key() const {
        return warp_key + (lane & 3) * 2;
    }

    METHOD bool has_keys() const {
        return EVEN_SHARE >= 16 || warp_key < KEYS;
    }

    METHOD void sum_by_mma(uint32_t queries, uint32_t keys, int smem_tiles, part_sums &sums) const {
#pragma unroll
        for (float &sum : sums) {
            sum = 0.0F;
        }
        const int q_offset = smem_tile_offset(2 * ROWS, 2 * warp_row + (lane & 15), lane >> 4);
        const int k_offset = smem_tile_offset(KEYS, warp_key + (lane >> 4) * 8 + (lane & 7), lane >> 3 & 1);
        /* Unrolled for 64 keys, the loads would take all the registers. */
#pragma unroll(COUNT > 8 ? 1 : PART_BLOCKS)
        for (int first = 0; first < PART_VEC16S; first += BLOCK_VEC16S) {
            if (first == SMEM_TILE_VEC16S && smem_tiles == 1) {
                break;
            }
#pragma unroll
            for (int i = 0; i < BLOCK_VEC16S; i += 2) {
                const int swizzle = ((first & 7) + i) * VEC16;
                uint32_t a[4];
                ldmatrix(a, queries + (q_offset ^ swizzle) + (first >> 3) * 2 * ROWS * SMEM_TILE_ROW);
#pragma unroll
                for (int key = 0; key < WARP_KEYS; key += 16) {
                    uint32_t b[4];
                    ldmatrix(b, keys + (k_offset ^ swizzle) + ((first >> 3) * KEYS + key) * SMEM_TILE_ROW);
                    mma(sums + key / 2, a, b[0], b[1]);
                    mma(sums + key / 2 + 4, a, b[2], b[3]);
                }
            }
        }
    }

    template <int SIZE> METHOD int smem_tiles_of_key() const {
        return SIZE ? SIZE * 2 / SMEM_TILE_ROW : block.layout.key_smem_tiles;
    }

    template <int SIZE> METHOD void add_part(int part, uint32_t keys, tile_scores &scores) const {
        const int first = part * PART_SMEM_TILES;
        const int smem_tiles = SIZE && SIZE % LS_HEAD_PART == 0
                                   ? PART_SMEM_TILES
                                   : min(smem_tiles_of_key<SIZE>() - first, PART_SMEM_TILES);
        const uint32_t queries = shared_address(block.memory) + block.layout.q_at + first * 2 * ROWS * SMEM_TILE_ROW;
        keys += first * KEYS * SMEM_TILE_ROW;
        part_sums sums;
        if constexpr (WGMMA) {
            const uint32_t a = queries + warp_row / 32 * 64 * SMEM_TILE_ROW;
            smem_tiles == 2 ? multiply_part<ROWS, 2>(sums, a, keys) : multiply_part<ROWS, 1>(sums, a, keys);
        } else {
            sum_by_mma(queries, keys, smem_tiles, sums);
        }
        scores.add_part(sums, block.units() + part * KEYS + first_key());
    }

    template <int SIZE> METHOD void multiply(uint32_t keys, tile_scores &scores) const {
        add_part<SIZE>(0, keys, scores);
#pragma unroll(SIZE &&COUNT == 4 ? 4 : 1)
        for (int part = 1; __builtin_expect(part * PART_SMEM_TILES < smem_tiles_of_key<SIZE>(), 0); part++) {
            add_part<SIZE>(part, keys, scores);
        }
    }

    METHOD bool apply_mask(int tile, float factor, tile_scores &scores) const {
        const int left = static_cast<int>(block.args.k.ne[1]) - tile * KEYS - first_key();
        const uint16_t *mask = shared.masks[row()];
        uint16_t entries[COUNT];
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            entries[n] =
                load_if(mask && scores.key_of(n) < left, mask + (tile * KEYS + first_key()) + scores.key_of(n));
        }
        return scores.mask(factor, shared.mask_factors[row()],
                           [&](int n) { return scores.key_of(n) < left ? ls_from_f16(entries[n]) : -INFINITY; });
    }

    /* Turns the products into scores, and raises the row's tops to them. */
    METHOD void rate(int listed, tile_scores &scores) const {
        ls_split_record &record = shared.records[row()];
        const float factor = scores.template squash<2>(shared.factors[row()], block.args.cap);
        scores.load_exponents(shared.exponents + first_key());
        bool sound = true;
        if (__builtin_expect(listed & 1, 0)) {
            sound = apply_mask(block.tile_at(listed >> 1), factor, scores);
        } else {
            scores.scale(factor);
        }
        const score_range range = scores.range();
        if (__builtin_expect(!(sound & range.is_safe) | weights.is_under(range.peaks), 0)) {
            atomicMax(&record.weight_top, ls_top(range.peaks.x));
            atomicMax(&record.value_top, ls_top(range.peaks.y));
            if (!(sound & scores.is_sound(range, listed & 1))) {
                atomicOr(&record.spoiled, 1);
            }
        }
    }

    /* Once all threads of the row have rated their keys, writes the weights' limbs. */
    METHOD void weigh(const tile_scores &scores) {
        const int2 tops = *reinterpret_cast<const int2 *>(&shared.records[row()].weight_top);
        uint32_t rise = 0;
        if (__builtin_expect(weights.is_under(tops), 0)) {
            rise = weights.follow(tops);
        }
        if (warp_key == 0) {
            shared.rises[row()] = static_cast<uint8_t>(rise);
        }
        __syncwarp();
        weights.write<ROWS, WGMMA>(scores,
                                   block.limbs() + weights.offset_of_lane<ROWS, WGMMA>(lane, warp_row, warp_key));
    }

    /* Scores the keys of one turn. SIZE is that of a key, or 0 if only the arguments tell it. */
    template <int SIZE> METHOD void run(uint32_t keys, int listed) {
        if constexpr (COUNT > 8) {
            /* This adds zero. Otherwise every address that follows from the lane would keep a register. */
            lane += block.args.splits >> 31;
        }
        tile_scores scores;
        if (has_keys()) {
            multiply<SIZE>(keys, scores);
            rate(listed, scores);
        }
        WARP_KEYS == KEYS ? __syncwarp() : __syncthreads();
        if (has_keys()) {
            weigh(scores);
        }
    }

    /* Adds the threads' denominators to the rows' records. Each lane adds one limb. */
    METHOD void total_weights() {
        const int t = lane & 3;
        weights.total();
        const int32_t(&limbs)[LS_LIMBS] = weights.limbs;
        atomicAdd(&shared.records[row()].weight[t], t < 2 ? (t ? limbs[1] : limbs[0]) : (t == 2 ? limbs[2] : limbs[3]));
    }
};

#endif
