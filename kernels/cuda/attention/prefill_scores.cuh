/* A scoring warpgroup of prefill attention. For half of the rows, it does Q.K and turns the scores into the limbs of
 * their weights. A thread holds one row for 16 keys, and four neighbouring lanes hold the same row. */
#ifndef LS_CUDA_ATTENTION_PREFILL_SCORES_CUH
#define LS_CUDA_ATTENTION_PREFILL_SCORES_CUH

#include "kernels/cuda/attention/prefill_shared.cuh"
#include "kernels/cuda/attention/weights.cuh"

struct prefill_scorer {
    static constexpr int COUNT = KEYS / 4;
    static_assert(KEYS == 64 && ROWS == 2 * 32, "that is the wgmma's shape, for two warpgroups");
    static_assert(LS_PREFILL_MAX_K_SIZE * 2 <= 3 * SMEM_TILE_ROW, "there is a main loop for each size");
    using tile_scores = row_scores<COUNT>;

    const prefill_block &block;
    prefill_shared &shared = block.shared;
    int warp = warp_index();
    /* Through a shuffle, or ptxas would read the thread's number again at each use. */
    int lane = __shfl_sync(ALL_LANES, lane_index(), lane_index());
    row_weights weights;
    bool usable = true;

    METHOD int row() const {
        return warp * 8 + (lane >> 2);
    }

    METHOD int first_key() const {
        return (lane & 3) * 2;
    }

    /* The planner ensures that the cache ends with a whole pair of keys, and that a pair's entries in the mask are one
     * aligned word. */
    METHOD bool apply_mask(int tile, float factor, tile_scores &scores) const {
        const int key = tile * KEYS + first_key();
        const int left = static_cast<int>(block.args.k.ne[1]) - key;
        const int32_t *mask = reinterpret_cast<const int32_t *>(shared.masks[row()] + key);
        uint32_t pairs[COUNT / 2];
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            const bool exists = i * 8 < left;
            pairs[i] =
                load_if(exists && block.args.mask.data, mask + i * 4, exists ? 0 : static_cast<int32_t>(HIDDEN_PAIR));
        }
        return scores.mask(factor, shared.mask_factors[row()], [&](int n) { return f16_of_pair(pairs[n / 2], n % 2); });
    }

    METHOD uint32_t raise_tops(int2 peaks) {
        return weights.follow({max(weights.tops.x, ls_top(largest_of_lanes<4>(peaks.x))),
                               max(weights.tops.y, ls_top(largest_of_lanes<4>(peaks.y)))});
    }

    /* Turns a tile's products into the limbs of its weights. The usual tile takes one vote and no other branch. */
    METHOD void weigh(int listed, float factor, tile_scores &scores, int stage) {
        if (__builtin_expect(listed & 1, 0)) {
            usable &= apply_mask(listed >> 1, factor, scores);
            factor = 1.0F;
        }
        scores.scale(factor);
        const score_range range = scores.range(ls_from_bits(LS_ROUNDER_BITS + (block.args.splits >> 31)));
        uint32_t rise = 0;
        if (__builtin_expect(__any_sync(ALL_LANES, weights.is_under(range.peaks) | !range.is_safe), 0)) {
            usable &= scores.is_sound(range, listed & 1);
            rise = raise_tops(range.peaks);
        }
        weights.write<ROWS, true>(scores,
                                  block.limbs_at(stage) + weights.offset_of_lane<ROWS, true>(lane, warp * 8, 0));
        shared.rises[stage][row()] = static_cast<uint8_t>(rise);
    }

    /* The next tile's Q.K runs while the weights of this tile are made. After the last tile it multiplies the queries
     * by themselves, since a branch would make ptxas wait for each wgmma.
     *
     * A warp's accesses to shared memory queue behind its wgmmas, so all loads and waits come before those. The limbs
     * of the tile before are handed over only then, so that their P.V follows this Q.K and does not hold it up. */
    template <int SMEM_TILES> METHOD void mainloop(int count) {
        constexpr int FIRST_PART = SMEM_TILES < PART_SMEM_TILES ? SMEM_TILES : PART_SMEM_TILES;
        const uint32_t queries = block.address + warp / 4 * ROWS * SMEM_TILE_ROW;
        pipeline_state<LS_MOST_PREFILL_KEY_STAGES> keys(shared.keys, block.layout.key_stages);
        limb_pipeline limbs(shared.limbs, STAGES);
        float sums[2 * COUNT];
        keys.wait_full();
        start_part<ROWS, FIRST_PART>(sums, queries, block.address + block.keys_at(0));
        wgmma_wait<0>();
#pragma unroll 1
        for (int turn = 0; turn < count; turn++, limbs.advance()) {
            /* This adds zero. Otherwise every address that follows from the lane would keep a register. */
            lane += block.args.splits >> 31;
            const int keys_at = block.keys_at(keys.stage);
            const auto &notes =
                *reinterpret_cast<const prefill_notes *>(block.memory + keys_at + block.layout.key_bytes);
            const int listed = shared.tiles[turn];
            const float own_factor = shared.factors[row()];
            tile_scores scores;
            keys.advance();
            fence_operand(sums);
            scores.add_part(sums, notes.units + first_key());
            scores.load_exponents(notes.exponents + first_key());
            const bool is_ready =
                mbarrier_test(keys.full(), keys.phase) & mbarrier_test(limbs.empty(), limbs.phase ^ 1);
            if constexpr (SMEM_TILES > FIRST_PART) {
                multiply_part<ROWS, SMEM_TILES - FIRST_PART>(sums, queries + FIRST_PART * 2 * ROWS * SMEM_TILE_ROW,
                                                             block.address + keys_at +
                                                                 FIRST_PART * KEYS * SMEM_TILE_ROW);
                scores.add_part(sums, notes.units + KEYS + first_key());
            }
            fence_async_proxy();
            const float factor = scores.squash<COUNT>(own_factor, block.args.cap);
            mbarrier_arrive_if(turn > 0, limbs.before().full());
            if (__builtin_expect(!is_ready, 0)) {
                limbs.wait_empty();
                if (turn + 1 < count) {
                    keys.wait_full();
                }
            }
            fence_operand(scores.of);
            start_part<ROWS, FIRST_PART>(sums, queries,
                                         block.address + (turn + 1 < count ? block.keys_at(keys.stage) : 0));
            weigh(listed, factor, scores, limbs.stage);
            wgmma_wait<0>();
        }
        fence_async_proxy();
        mbarrier_arrive_if(true, limbs.before().full());
    }

    /* Returns the record of the thread's row. */
    METHOD ls_split_record run(int count) {
        if (count > 0) {
            const int smem_tiles = block.layout.key_bytes / (KEYS * SMEM_TILE_ROW);
            smem_tiles == 2 ? mainloop<2>(count) : smem_tiles == 1 ? mainloop<1>(count) : mainloop<3>(count);
        }
        weights.total();
        const int32_t(&limbs)[LS_LIMBS] = weights.limbs;
        return {{limbs[0], limbs[1], limbs[2], limbs[3]},
                weights.tops.x,
                weights.tops.y,
                largest_of_lanes<4>(usable ? 0 : 1),
                shared.heads[row()]};
    }
};

#endif
