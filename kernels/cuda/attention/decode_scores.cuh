/* The Q.K and softmax of one consumer warpgroup of decode attention. It turns a tile of keys into the limbs of their
 * weights, and adds to the denominators. A thread holds one or two rows for many keys. The arithmetic is in
 * kernels/numerics/attention.h. */
#ifndef LS_CUDA_ATTENTION_DECODE_SCORES_CUH
#define LS_CUDA_ATTENTION_DECODE_SCORES_CUH

#include "kernels/cuda/attention/queries.cuh"
#include "kernels/cuda/attention/weights.cuh"

/* Converts the queries to f16 smem tiles. All consumers call it. The rows are read twice: for their largest magnitude,
 * and then from L1. */
template <bool ALIGNED, int ROWS, int KEYS>
DEVICE void load_queries(const ls_attention_args &args, decode_shared<ROWS, KEYS> &shared, char *smem_tiles) {
    constexpr int LANES = CONSUMERS / ROWS;
    constexpr int BATCH = ALIGNED && LANES < 16 ? 16 / LANES : 1; /* a head of 128 is loaded at once */
    const int row = static_cast<int>(threadIdx.x) / LANES;
    const int size = static_cast<int>(args.k.ne[0]);
    uint32_t largest = 0;
    ls_row_scale scale = {};
#pragma unroll 1
    for (int pass = 0; pass < 2; pass++) {
#pragma unroll 1
        for (int first = threadIdx.x % LANES; first < vec16s_of(size); first += BATCH * LANES) {
            query_vec16s<BATCH, LANES> mine;
            mine.template load<ALIGNED>(shared.queries[row], first, size);
            largest = mine.largest(largest);
            mine.template store<ROWS>(smem_tiles, row, first, vec16s_of(size), scale.in);
        }
        scale = ls_row_scale_for(largest_of_lanes<LANES>(largest), false);
    }
    if (threadIdx.x % LANES == 0) {
        shared.factors[row] = scale.out * args.score_scale;
    }
}

template <int ROWS, int KEYS> struct decode_scores {
    /* The four warps form a grid of row groups and key groups. With few keys, some warps get none. */
    static constexpr int ROW_GROUPS = ROWS < 16 ? 1 : ROWS / 16;
    static constexpr int MY_ROWS = ROWS < 16 ? 1 : 2;
    static constexpr int EVEN_SHARE = KEYS * ROW_GROUPS / 4;
    static constexpr int WARP_KEYS = EVEN_SHARE < 16 ? 16 : EVEN_SHARE;
    static constexpr int COUNT = WARP_KEYS / 2;

    const ls_attention_args &args;
    decode_shared<ROWS, KEYS> &shared;
    int warp = warp_index() % 4;
    int t = lane_index() % 4;
    int first_row = warp % ROW_GROUPS * 16 + lane_index() / 4; /* and the one 8 further on */
    int first_key = warp / ROW_GROUPS * WARP_KEYS;
    row_weights weights[MY_ROWS];

    METHOD bool has_keys() const {
        return EVEN_SHARE >= 16 || first_key < KEYS;
    }

    /* The accumulator that holds the thread's score number n of row r. */
    static METHOD int index_of(int r, int n) {
        return n / 2 * 4 + r * 2 + n % 2;
    }

    METHOD int key_of(int n) const {
        return first_key + 2 * t + n / 2 * 8 + n % 2;
    }

    METHOD void multiply(uint32_t queries, uint32_t keys, float (&scores)[COUNT]) const {
        const int vec16s = vec16s_of(static_cast<int>(args.k.ne[0]));
        if (has_keys()) {
            const int lane = lane_index();
            const int q_offset = smem_tile_offset(ROWS, (warp % ROW_GROUPS * 16 + lane % 16) % ROWS, lane / 16);
            const int k_offset = smem_tile_offset(KEYS, first_key + lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll 1
            for (int first = 0; first < vec16s;
                 first += SMEM_TILE_VEC16S, queries += ROWS * SMEM_TILE_ROW, keys += KEYS * SMEM_TILE_ROW) {
#pragma unroll
                for (int vec16 = 0; vec16 < SMEM_TILE_VEC16S; vec16 += 2) {
                    uint32_t a[4];
                    ldmatrix(a, queries + (q_offset ^ vec16 * VEC16));
#pragma unroll
                    for (int key = 0; key < WARP_KEYS; key += 16) {
                        uint32_t b[4];
                        ldmatrix(b, keys + (k_offset ^ vec16 * VEC16) + key * SMEM_TILE_ROW);
                        if (first + vec16 < vec16s) {
                            mma<false>(scores + key / 2, a, b[0], b[1]);
                            mma<false>(scores + key / 2 + 4, a, b[2], b[3]);
                        }
                    }
                }
            }
        }
    }

    /* Applies the tanh of a soft cap. ls_score is then the plain score of the result, with the cap as its factor. */
    METHOD void squash(float (&scores)[COUNT]) const {
#pragma unroll
        for (int i = 0; i < MY_ROWS * COUNT / 2; i++) {
            float &score = scores[index_of(i % MY_ROWS, i / MY_ROWS)];
            score = ls_tanh(score * shared.factors[first_row + i % MY_ROWS * 8]);
        }
    }

    template <bool UNEVEN> METHOD void finish(const tile_notes<KEYS> &notes, int tile, float (&scores)[COUNT]) {
        const int last_key = static_cast<int>(args.k.ne[1]) - 1 - tile * KEYS;
#pragma unroll
        for (int r = 0; r < MY_ROWS; r++) {
            const int row = first_row + r * 8;
            const float factor = args.cap == 0.0F ? shared.factors[row] : args.cap;
            const float mask_factor = shared.mask_factors[row];
            const uint16_t *mask = shared.masks[row] + tile * KEYS + key_of(0);
            const bool is_masked = shared.masks[row];
            uint16_t bits[COUNT / 2] = {};
#pragma unroll
            for (int n = 0; UNEVEN && n < COUNT / 2; n++) {
                bits[n] = load_if(is_masked && key_of(n) <= last_key, mask + (key_of(n) - key_of(0)));
            }
            bool usable = true;
            float squares = 0.0F;
#pragma unroll
            for (int n = 0; n < COUNT / 2; n++) {
                const bool hidden = UNEVEN && (bits[n] == LS_F16_MINUS_INFINITY || key_of(n) > last_key);
                const float poison = notes.poisons[key_of(n)];
                const float bias = UNEVEN ? fmaf(ls_from_f16(bits[n]), mask_factor, poison) : poison;
                const float score = ls_score(scores[index_of(r, n)], factor, 0.0F, bias);
                usable &= !UNEVEN || hidden || ls_score_is_usable(score);
                squares = fmaf(score, score, squares);
                scores[index_of(r, n)] = hidden ? LS_HIDDEN_SCORE : score;
            }
            /* A sum of squares rules out a score that is too large, because multiplying has twice the rate of
             * comparing. */
            if (!UNEVEN && __builtin_expect(!(squares < LS_SCORE_LIMIT * LS_SCORE_LIMIT), 0)) {
#pragma unroll
                for (int n = 0; n < COUNT / 2; n++) {
                    fence_operand(scores[index_of(r, n)]);
                    usable &= ls_score_is_usable(scores[index_of(r, n)]);
                }
            }
            if (!usable) {
                atomicOr(&shared.records[row].spoiled, 1);
            }
        }
    }

    /* Returns the highest exponent among the thread's scores of a row, without and with the value exponents added. */
    METHOD int2 peaks_of(const tile_notes<KEYS> &notes, const float (&scores)[COUNT], int r) const {
        int2 peaks = {LS_NO_TOP + LS_ROUNDER_BITS, LS_NO_TOP + LS_ROUNDER_BITS};
#pragma unroll
        for (int n = 0; n < COUNT / 2; n++) {
            const int score_exponent = static_cast<int>(ls_bits(scores[index_of(r, n)] + LS_ROUNDER));
            peaks = {max(peaks.x, score_exponent), __viaddmax_s32(score_exponent, notes.exponents[key_of(n)], peaks.y)};
        }
        return {peaks.x - LS_ROUNDER_BITS, peaks.y - LS_ROUNDER_BITS};
    }

    METHOD void raise_tops(int2 peaks, int r) {
        if (peaks.x > weights[r].tops.x || peaks.y > weights[r].tops.y) {
            atomicMax(&shared.records[first_row + r * 8].weight_top, ls_top(peaks.x));
            atomicMax(&shared.records[first_row + r * 8].value_top, ls_top(peaks.y));
        }
    }

    METHOD void follow_tops(int r) {
        const ls_split_record &record = shared.records[first_row + r * 8];
        weights[r].follow({record.weight_top, record.value_top});
    }

    METHOD void write_weights(const tile_notes<KEYS> &notes, const float (&scores)[COUNT], uint32_t limbs) {
        const int lane = opaque(lane_index());
        const uint32_t offset = limbs + limb_offset<ROWS>(warp % ROW_GROUPS * 16 + lane % 8, lane / 8, first_key);
#pragma unroll
        for (int key = 0; key < WARP_KEYS; key += 16) {
            const int2 exponents[2] = {*reinterpret_cast<const int2 *>(notes.exponents + key_of(key / 4)),
                                       *reinterpret_cast<const int2 *>(notes.exponents + key_of(key / 4 + 2))};
#pragma unroll
            for (int r = 0; r < MY_ROWS; r++) {
                weights[r].write(scores + index_of(r, key / 4), exponents, offset + limb_offset<ROWS>(r * 8, 0, key));
            }
        }
#pragma unroll
        for (row_weights &row : weights) {
            row.end_tile();
        }
    }

    /* A turn calls multiply, rate, agree_on_tops and hand_over. This one turns products into scores, and finds their
     * highest exponents. */
    METHOD void rate(int turn, const tile_notes<KEYS> &notes, float (&scores)[COUNT], int2 (&peaks)[MY_ROWS]) {
        /* Otherwise the compiler would compute every address that follows from these once, and keep it in a
         * register. */
        t = opaque(t);
        first_row = opaque(first_row);
        mbarrier_arrive_if(true, shared_address(&shared.keys.empty[turn % 2]));
        if (has_keys()) {
            if (__builtin_expect(args.cap != 0.0F, 0)) {
                squash(scores);
            }
            notes.tile % 2 ? finish<true>(notes, notes.tile / 2, scores) : finish<false>(notes, notes.tile / 2, scores);
        }
#pragma unroll
        for (int r = 0; r < MY_ROWS; r++) {
            peaks[r] = has_keys() ? peaks_of(notes, scores, r) : int2{LS_NO_TOP, LS_NO_TOP};
        }
    }

    /* Tops rise in the order of the turns, so that limbs only ever move down. */
    METHOD void agree_on_tops(int turn, const int2 (&peaks)[MY_ROWS], int *limb_tops) {
        /* This wait also shows that the other warpgroup is done with the tile that last used this stage of limbs. */
        mbarrier_wait(shared_address(&shared.tops.full[(turn + 1) % 2]), (turn - 1) >> 1 & 1);
#pragma unroll
        for (int r = 0; r < MY_ROWS; r++) {
            raise_tops(peaks[r], r);
        }
        sync_among<WARPGROUP>(AMONG_EVEN_SCORERS + turn % 2);
#pragma unroll
        for (int r = 0; r < MY_ROWS; r++) {
            follow_tops(r);
            if (first_key == 0 && t == 0) {
                limb_tops[first_row + r * 8] = weights[r].tops.y;
            }
        }
        mbarrier_arrive_if(true, shared_address(&shared.tops.full[turn % 2]));
    }

    METHOD void hand_over(const tile_notes<KEYS> &notes, const float (&scores)[COUNT], uint32_t limbs,
                          uint32_t barrier) {
        if (has_keys()) {
            write_weights(notes, scores, limbs);
        }
        fence_async_proxy();
        mbarrier_arrive_if(true, barrier);
    }

    /* Adds the threads' denominators to the rows' records, once the tops are final. */
    METHOD void total_weights() {
#pragma unroll
        for (int r = 0; r < MY_ROWS; r++) {
            follow_tops(r);
            weights[r].add_to(shared.records[first_row + r * 8]);
        }
    }
};

#endif
