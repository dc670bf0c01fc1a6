/* The Q.K and softmax of one consumer warpgroup of decode attention. It turns a tile of keys into the limbs of their
 * weights, and adds to the denominators. A thread holds one row for many keys. The arithmetic is in
 * kernels/numerics/attention.h. */
#ifndef LS_CUDA_ATTENTION_SM90_DECODE_SCORES_CUH
#define LS_CUDA_ATTENTION_SM90_DECODE_SCORES_CUH

#include "kernels/cuda/attention/sm90/decode_shared.cuh"
#include "kernels/cuda/attention/weights.cuh"

template <int ROWS, int KEYS> struct sm90_scores {
    /* The four warps form a grid of row groups and key groups. With few keys, some warps get none. */
    static constexpr int ROW_GROUPS = ROWS / 8;
    static constexpr int EVEN_SHARE = KEYS * ROW_GROUPS / 4;
    static constexpr int WARP_KEYS = EVEN_SHARE < 16 ? 16 : EVEN_SHARE;
    static constexpr int COUNT = WARP_KEYS / 4;
    using tile_scores = row_scores<COUNT>;

    const ls_attention_args &args;
    sm90_shared<ROWS, KEYS> &shared;
    int warp = warp_index() % 4;
    int row = warp % ROW_GROUPS * 8 + lane_index() / 4;
    int warp_key = warp / ROW_GROUPS * WARP_KEYS;
    int first_key = warp_key + lane_index() % 4 * 2;
    row_weights weights;

    METHOD bool has_keys() const {
        return EVEN_SHARE >= 16 || warp_key < KEYS;
    }

    /* The limbs of 32 queries fill the rows of a wgmma. Fewer take mma.sync, which lets the warps share the keys. */
    METHOD void sum_part(uint32_t queries, uint32_t keys, int smem_tiles, float (&sums)[2 * COUNT]) const {
        if constexpr (ROW_GROUPS == 4) {
            static_assert(KEYS == 64, "that is the wgmma's shape");
            smem_tiles == 1 ? multiply_part<ROWS, 1>(sums, queries, keys) : multiply_part<ROWS, 2>(sums, queries, keys);
        } else {
#pragma unroll
            for (float &sum : sums) {
                sum = 0.0F;
            }
            const int lane = lane_index();
            const int q_offset = smem_tile_offset(2 * ROWS, warp % ROW_GROUPS * 16 + lane % 16, lane / 16);
            const int k_offset = smem_tile_offset(KEYS, warp_key + lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll 1
            for (; smem_tiles > 0; smem_tiles--, queries += 2 * ROWS * SMEM_TILE_ROW, keys += KEYS * SMEM_TILE_ROW) {
#pragma unroll
                for (int vec16 = 0; vec16 < SMEM_TILE_VEC16S; vec16 += 2) {
                    uint32_t a[4];
                    ldmatrix(a, queries + (q_offset ^ vec16 * VEC16));
#pragma unroll
                    for (int key = 0; key < WARP_KEYS; key += 16) {
                        uint32_t b[4];
                        ldmatrix(b, keys + (k_offset ^ vec16 * VEC16) + key * SMEM_TILE_ROW);
                        mma(sums + key / 2, a, b[0], b[1]);
                        mma(sums + key / 2 + 4, a, b[2], b[3]);
                    }
                }
            }
        }
    }

    /* A turn calls multiply, rate, agree_on_tops and hand_over. */
    METHOD void multiply(uint32_t queries, uint32_t keys, const float *units, tile_scores &scores) {
        /* Otherwise the compiler would compute every address that follows from these once, and keep it in a
         * register. */
        first_key = opaque(first_key);
        row = opaque(row);
        if (ROW_GROUPS == 4) {
            fence_async_proxy(); /* for the queries and the keys; in a producer it could wait for the next copies */
        }
        int left = has_keys() ? vec16s_of(static_cast<int>(args.k.ne[0])) / SMEM_TILE_VEC16S : 0;
#pragma unroll 1
        for (; left > 0; left -= PART_SMEM_TILES, units += KEYS) {
            float sums[2 * COUNT];
            sum_part(queries, keys, min(left, PART_SMEM_TILES), sums);
            scores.add_part(sums, units + first_key);
            queries += PART_SMEM_TILES * 2 * ROWS * SMEM_TILE_ROW;
            keys += PART_SMEM_TILES * KEYS * SMEM_TILE_ROW;
        }
    }

    METHOD bool apply_mask(int tile, float factor, tile_scores &scores) const {
        const int left = static_cast<int>(args.k.ne[1]) - tile * KEYS - first_key;
        const uint16_t *mask = shared.masks[row];
        uint16_t entries[COUNT];
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            entries[n] = load_if(mask && scores.key_of(n) < left, mask + (tile * KEYS + first_key) + scores.key_of(n));
        }
        return scores.mask(factor, shared.mask_factors[row],
                           [&](int n) { return scores.key_of(n) < left ? ls_from_f16(entries[n]) : -INFINITY; });
    }

    /* Releases the keys, turns the products into scores, and returns their peaks. */
    METHOD int2 rate(int turn, const turn_notes<KEYS> &notes, tile_scores &scores) const {
        mbarrier_arrive_if(true, shared_address(&shared.keys.empty[turn % 2]));
        if (!has_keys()) {
            return {LS_NO_TOP, LS_NO_TOP};
        }
        scores.load_exponents(notes.exponents + first_key);
        const float factor = scores.template squash<COUNT>(shared.factors[row], args.cap);
        const int listed = notes.tile;
        bool sound = true;
        if (listed & 1) {
            sound = apply_mask(listed >> 1, factor, scores);
        } else {
            scores.scale(factor);
        }
        const score_range range = scores.range();
        if (__builtin_expect(!(sound & range.is_safe), 0) && !(sound & scores.is_sound(range, listed & 1))) {
            atomicOr(&shared.records[row].spoiled, 1);
        }
        return range.peaks;
    }

    METHOD void follow_tops() {
        weights.follow({shared.records[row].weight_top, shared.records[row].value_top});
    }

    /* Tops rise in the order of the turns, so that limbs only ever move down. */
    METHOD void agree_on_tops(int turn, int2 peaks, int *limb_tops) {
        /* This wait also shows that the other warpgroup is done with the tile that last used this stage of limbs. */
        mbarrier_wait(shared_address(&shared.tops.full[(turn + 1) % 2]), (turn - 1) >> 1 & 1);
        if (weights.is_under(peaks)) {
            atomicMax(&shared.records[row].weight_top, ls_top(peaks.x));
            atomicMax(&shared.records[row].value_top, ls_top(peaks.y));
        }
        sync_among<WARPGROUP>(AMONG_EVEN_SCORERS + turn % 2);
        follow_tops();
        if (first_key == 0) {
            limb_tops[row] = weights.tops.y;
        }
        mbarrier_arrive_if(true, shared_address(&shared.tops.full[turn % 2]));
    }

    METHOD void hand_over(const tile_scores &scores, uint32_t limbs, uint32_t barrier) {
        if (has_keys()) {
            const int offset =
                weights.offset_of_lane<ROWS, true>(opaque(lane_index()), warp % ROW_GROUPS * 8, warp_key);
            weights.write<ROWS, true>(scores, limbs + offset);
        }
        fence_async_proxy();
        mbarrier_arrive_if(true, barrier);
    }

    /* Adds the threads' denominators to the rows' records, once the tops are final. Each lane adds one limb. */
    METHOD void total_weights() {
        const int t = lane_index() % 4;
        follow_tops();
        weights.total();
        const int32_t(&limbs)[LS_LIMBS] = weights.limbs;
        atomicAdd(&shared.records[row].weight[t], t < 2 ? (t ? limbs[1] : limbs[0]) : (t == 2 ? limbs[2] : limbs[3]));
    }
};

#endif
