/* A scoring warpgroup of prefill attention. For every other tile of keys, it does Q.K and turns the scores into the
 * limbs of their weights. A thread holds two rows for 16 keys, and four neighbouring lanes hold the same rows. */
#ifndef LS_CUDA_ATTENTION_PREFILL_SCORES_CUH
#define LS_CUDA_ATTENTION_PREFILL_SCORES_CUH

#include "kernels/cuda/attention/prefill_shared.cuh"
#include "kernels/cuda/attention/weights.cuh"

struct prefill_scorer {
    static constexpr int COUNT = KEYS / 2; /* score i is of row i / 2 % 2, and of key i % 2 of pair i / 4 */
    static constexpr int PAIRS = COUNT / 4;

    const prefill_block &block;
    prefill_shared &shared = block.shared;
    int first_row = warp_index() % 4 * 16 + lane_index() / 4; /* and the one 8 further on */
    int first_key = lane_index() % 4 * 2;                     /* its pairs of keys start at every 8th from here */
    row_weights rows[2];
    bool usable[2] = {true, true};

    /* Queries and keys are padded to whole smem tiles with zeros, which change no sum. */
    METHOD void start_wgmmas(int keys, float (&scores)[COUNT]) const {
        static_assert(ROWS == KEYS, "their smem tiles have one size");
        uint64_t a = smem_tile_descriptor(block.address);
        uint64_t b = smem_tile_descriptor(block.address + keys);
        int at = 0;
#pragma unroll 1
        do {
            wgmma_fence();
#pragma unroll
            for (int vec16 = 0; vec16 < SMEM_TILE_VEC16S; vec16 += 2) {
                wgmma_smem_tiles(scores, a + vec16, b + vec16, at || vec16);
            }
            wgmma_commit();
            a += KEYS * SMEM_TILE_ROW / VEC16, b += KEYS * SMEM_TILE_ROW / VEC16, at += KEYS * SMEM_TILE_ROW;
        } while (at < block.layout.key_bytes);
    }

    METHOD float2 poisons_of(const key_notes<KEYS> &notes, int pair) const {
        return *reinterpret_cast<const float2 *>(notes.poisons + first_key + pair * 8);
    }

    METHOD int2 exponents_of(const key_notes<KEYS> &notes, int pair) const {
        return *reinterpret_cast<const int2 *>(notes.exponents + first_key + pair * 8);
    }

    METHOD void finish_even(const key_notes<KEYS> &notes, const float (&factors)[2], float (&scores)[COUNT]) {
        float squares[2] = {};
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const float2 poisons = poisons_of(notes, i / 4);
            scores[i] = ls_score(scores[i], factors[i / 2 % 2], 0.0F, i % 2 ? poisons.y : poisons.x);
            squares[i % 2] = fmaf(scores[i], scores[i], squares[i % 2]);
        }
        /* A sum of squares rules out a score that is too large, because multiplying has twice the rate of comparing. */
        if (__builtin_expect(!(squares[0] + squares[1] < LS_SCORE_LIMIT * LS_SCORE_LIMIT), 0)) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                fence_operand(scores[i]);
                usable[i / 2 % 2] &= ls_score_is_usable(scores[i]);
            }
        }
    }

    /* The planner ensures that the cache ends with a whole pair of keys, and that a pair's entries in the mask are one
     * aligned word. */
    METHOD void finish_uneven(const key_notes<KEYS> &notes, const float (&factors)[2], int tile,
                              float (&scores)[COUNT]) {
        const int key = tile * KEYS + first_key;
        const int left = static_cast<int>(block.args.k.ne[1]) - key;
        int32_t entries[PAIRS][2];
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            const uint16_t *mask = shared.masks[first_row + i % 2 * 8] + key;
            const bool exists = i / 2 * 8 < left;
            entries[i / 2][i % 2] =
                load_if(exists && block.args.mask.data, reinterpret_cast<const int32_t *>(mask) + i / 2 * 4,
                        exists ? 0 : static_cast<int32_t>(HIDDEN_PAIR));
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int r = i / 2 % 2;
            const float2 poisons = poisons_of(notes, i / 4);
            const float entry = ls_from_f16(static_cast<uint16_t>(entries[i / 4][r] >> i % 2 * 16));
            const float bias = fmaf(entry, shared.mask_factors[first_row + r * 8], i % 2 ? poisons.y : poisons.x);
            const float score = ls_score(scores[i], factors[r], 0.0F, bias);
            usable[r] &= (entry == -INFINITY) | ls_score_is_usable(score);
            scores[i] = entry == -INFINITY ? LS_HIDDEN_SCORE : score;
        }
    }

    /* With a cap, ls_score is the plain score of the tanh, with the cap as its factor. */
    METHOD void finish(const key_notes<KEYS> &notes, int listed, float (&scores)[COUNT]) {
        float factors[2] = {shared.factors[first_row], shared.factors[first_row + 8]};
        if (__builtin_expect(block.args.cap != 0.0F, 0)) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                scores[i] = ls_tanh(scores[i] * factors[i / 2 % 2]);
            }
            factors[0] = factors[1] = block.args.cap;
        }
        listed & 1 ? finish_uneven(notes, factors, listed >> 1, scores) : finish_even(notes, factors, scores);
    }

    /* Finds the thread's highest exponent in each row, without and with the value exponents added. */
    METHOD void find_peaks(const key_notes<KEYS> &notes, const float (&scores)[COUNT], int2 (&peaks)[2]) const {
        /* This equals LS_ROUNDER. Given the constant, ptxas would keep each exponent for the weights, and run out of
         * registers. */
        const float rounder = ls_from_bits(LS_ROUNDER_BITS + (block.args.splits >> 31));
        peaks[0] = peaks[1] = {LS_NO_TOP + LS_ROUNDER_BITS, LS_NO_TOP + LS_ROUNDER_BITS};
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int2 &peak = peaks[i / 2 % 2];
            const int2 exponents = exponents_of(notes, i / 4);
            const int score_exponent = static_cast<int>(ls_bits(scores[i] + rounder));
            peak = {max(peak.x, score_exponent),
                    __viaddmax_s32(score_exponent, i % 2 ? exponents.y : exponents.x, peak.y)};
        }
#pragma unroll
        for (int2 &peak : peaks) {
            peak = {peak.x - LS_ROUNDER_BITS, peak.y - LS_ROUNDER_BITS};
        }
    }

    /* Waits for the tops of a turn. Before the first turn they are LS_NO_TOP. */
    METHOD void wait_tops(int turn, int2 (&tops)[2]) const {
        mbarrier_wait(shared_address(&shared.risen.full[turn & 1]), turn >> 1 & 1);
        tops[0] = shared.tops[block.limb_stage(turn)][first_row];
        tops[1] = shared.tops[block.limb_stage(turn)][first_row + 8];
    }

    /* Tops rise in the order of the turns, so that limbs only ever move down. A row without a top has only zeros, which
     * need no moving. */
    METHOD void raise_tops(int turn, const int2 (&earlier)[2], const int2 (&peaks)[2]) {
        bool changes = false;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            changes |=
                (max(earlier[r].x, peaks[r].x) > rows[r].tops.x) | (max(earlier[r].y, peaks[r].y) > rows[r].tops.y);
        }
        uint32_t rises[2] = {};
        if (__builtin_expect(__any_sync(ALL_LANES, changes), 0)) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                rows[r].follow({max(earlier[r].x, ls_top(largest_of_lanes<4>(peaks[r].x))),
                                max(earlier[r].y, ls_top(largest_of_lanes<4>(peaks[r].y)))});
                const uint32_t rise = rows[r].tops.y - earlier[r].y;
                rises[r] = earlier[r].y == LS_NO_TOP ? 0 : min(rise / 8, LS_LIMBS);
            }
        }
#pragma unroll
        for (int r = 0; r < 2 && first_key == 0; r++) {
            shared.tops[block.limb_stage(turn)][first_row + r * 8] = rows[r].tops;
            shared.rises[block.limb_stage(turn)][first_row + r * 8] = static_cast<uint8_t>(rises[r]);
        }
        mbarrier_arrive_if(true, shared_address(&shared.risen.full[turn & 1]));
    }

    /* Writes the weights of the pairs from FIRST up to END, whose scores begin at `scores`. */
    template <int FIRST, int END>
    METHOD void write_weights(const key_notes<KEYS> &notes, const float *scores, int turn) {
        const uint32_t offset =
            block.limbs_at(turn) + limb_offset<ROWS>((first_row & -16) + lane_index() % 8, lane_index() / 8, 0);
#pragma unroll
        for (int pair = FIRST; pair < END; pair += 2, scores += 8) {
            const int2 exponents[2] = {exponents_of(notes, pair), exponents_of(notes, pair + 1)};
            rows[0].write(scores, exponents, offset + limb_offset<ROWS>(0, 0, pair * 8));
            rows[1].write(scores + 2, exponents, offset + limb_offset<ROWS>(8, 0, pair * 8));
        }
    }

    /* The next tile's Q.K runs while the last weights of this tile are written. After the last tile it multiplies the
     * queries by themselves, since a branch would make ptxas wait for each wgmma. */
    METHOD void mainloop(int count) {
        constexpr int LATE_PAIRS = PAIRS / 2;
        pipeline_state<LS_MOST_PREFILL_KEY_STAGES> keys(shared.keys, block.layout.key_stages);
        keys.stage = warp_index() / 4;
        int turn = keys.stage;
        float scores[COUNT] = {};
        keys.wait_full();
        start_wgmmas(block.keys_at(keys.stage), scores);
        wgmma_wait<0>();
#pragma unroll 1
        do {
            const auto &notes = *reinterpret_cast<const key_notes<KEYS> *>(block.memory + block.keys_at(keys.stage) +
                                                                           block.layout.key_bytes);
            int2 earlier[2];
            int2 peaks[2];
            fence_operand(scores);
            finish(notes, shared.tiles[turn], scores);
            block.limb_pipeline(turn).wait_empty();
            wait_tops(turn - 1, earlier);
            find_peaks(notes, scores, peaks);
            raise_tops(turn, earlier, peaks);
            write_weights<0, PAIRS - LATE_PAIRS>(notes, scores, turn);
            /* These are copied by an addition, since a plain copy would share the accumulators' registers. */
            float late[LATE_PAIRS * 4];
#pragma unroll
            for (int i = 0; i < LATE_PAIRS * 4; i++) {
                asm volatile("add.f32 %0, %1, 0f00000000;" : "=f"(late[i]) : "f"(scores[COUNT - LATE_PAIRS * 4 + i]));
            }
            keys.advance();
            keys.advance();
            if (turn + 2 < count) {
                keys.wait_full();
            }
            fence_operand(scores);
            start_wgmmas(turn + 2 < count ? block.keys_at(keys.stage) : 0, scores);
            fence_operand(late);
            write_weights<PAIRS - LATE_PAIRS, PAIRS>(notes, late, turn);
            rows[0].end_tile();
            rows[1].end_tile();
            fence_async_proxy();
            mbarrier_arrive_if(true, block.limb_pipeline(turn).full());
            wgmma_wait<0>();
            turn += 2;
        } while (turn < count);
    }

    /* The rows' denominators are complete once both scoring warpgroups have returned from this. */
    METHOD void run(int count) {
        if (warp_index() / 4 < count) {
            mainloop(count);
        }
        int2 tops[2];
        wait_tops(count - 1, tops);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            ls_split_record &record = shared.records[first_row + r * 8];
            rows[r].follow(tops[r]);
            rows[r].add_to(record);
            if (!usable[r]) {
                atomicOr(&record.spoiled, 1);
            }
        }
    }
};

#endif
