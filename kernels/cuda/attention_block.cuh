/* One block of attention: ROWS query rows of one KV head, against its share of the keys, KEYS at a time.
 * The arithmetic is in kernels/numerics/attention.h.
 *
 * For each tile: scores on tensor cores, with a thread holding a few rows for many keys; the rows' tops are
 * raised; the weights go to shared memory as four planes of bytes; and wgmma adds values times bytes to
 * integer sums, with a thread holding a few values for many rows. Within 16 keys the bytes lie in the order
 * 2t, 2t + 1, 2t + 8, 2t + 9 for t = 0..3, which is how both the scores and the transposed values reach
 * thread t. */
#ifndef LS_CUDA_ATTENTION_BLOCK_CUH
#define LS_CUDA_ATTENTION_BLOCK_CUH

#include "kernels/cuda/attention_mask.cuh"
#include "kernels/cuda/rows.cuh"

/* Byte p of word i becomes byte i of word p. */
DEVICE void transpose_bytes(uint32_t (&word)[4]) {
    const uint32_t low[2] = {__byte_perm(word[0], word[1], 0x5140), __byte_perm(word[2], word[3], 0x5140)};
    const uint32_t high[2] = {__byte_perm(word[0], word[1], 0x7362), __byte_perm(word[2], word[3], 0x7362)};
    word[0] = __byte_perm(low[0], low[1], 0x5410);
    word[1] = __byte_perm(low[0], low[1], 0x7632);
    word[2] = __byte_perm(high[0], high[1], 0x5410);
    word[3] = __byte_perm(high[0], high[1], 0x7632);
}

/* Moves sums down by one position for each 8 levels that their top has risen. */
DEVICE void lower_digits(int32_t &d0, int32_t &d1, int32_t &d2, int32_t &d3, uint32_t rise) {
    d0 = rise == 0 ? d0 : rise == 8 ? d1 : rise == 16 ? d2 : rise == 24 ? d3 : 0;
    d1 = rise == 0 ? d1 : rise == 8 ? d2 : rise == 16 ? d3 : 0;
    d2 = rise == 0 ? d2 : rise == 8 ? d3 : 0;
    d3 = rise == 0 ? d3 : 0;
}

template <int ROWS, int KEYS> struct attention_shared {
    ls_split_record records[ROWS];
    const uint16_t *masks[ROWS];
    float *results[ROWS];
    float factors[ROWS], mask_factors[ROWS];
    alignas(8) int summed_tops[ROWS]; /* the value top that a row's sums stand under */
    /* Of each key's values. A key whose values are not finite adds NaN to its scores. */
    alignas(8) int exponents[KEYS];
    alignas(8) float value_factors[KEYS], poisons[KEYS];
    tile_survey<KEYS> survey;
};

template <int ROWS, int VALUES, int KEYS> struct attention_block {
    /* For scores, warps form a grid of row groups and key groups. With few keys, some have none. */
    static constexpr int Q_ROWS = ROWS < 16 ? 16 : ROWS;
    static constexpr int ROW_GROUPS = Q_ROWS / 16;
    static constexpr int MY_ROWS = ROWS < 16 ? 1 : 2;
    static constexpr int EVEN_SHARE = KEYS * ROW_GROUPS * WARP / ATTENTION_THREADS;
    static constexpr int WARP_KEYS = EVEN_SHARE < 16 ? 16 : EVEN_SHARE;
    static constexpr int SCORES = WARP_KEYS / 2;
    /* For sums, a warpgroup takes every other panel of 64 values. */
    static constexpr int MY_PANELS = VALUES / 128;
    static_assert(KEYS <= PANEL_ROW && KEYS % 32 == 0, "a row's bytes for one tile fit one panel");
    static_assert(ROWS < 64 || WARP_KEYS == 64, "wgmma_panels gives 64 columns");
    static_assert(sizeof(attention_shared<ROWS, KEYS>) + PANEL_ALIGNMENT <= LS_ATTENTION_OTHER_SHARED,
                  "the plan must hold");

    const ls_attention_args &args;
    const ls_attention_layout &layout;
    attention_shared<ROWS, KEYS> &shared;
    char *memory;
    int warp = warp_index();
    int t = lane_index() % 4;
    int first_row = warp % ROW_GROUPS * 16 + lane_index() / 4; /* and the one 8 further on */
    int first_key = warp / ROW_GROUPS * WARP_KEYS;
    int weight_tops[MY_ROWS], value_tops[MY_ROWS];
    int32_t weights[MY_ROWS][LS_DIGITS] = {};
    int32_t sums[MY_PANELS][LS_DIGITS][ROWS / 2] = {};

    METHOD attention_block(const ls_attention_args &arguments, const ls_attention_layout &places,
                           attention_shared<ROWS, KEYS> &common, char *panels)
        : args(arguments), layout(places), shared(common), memory(panels) {
#pragma unroll
        for (int r = 0; r < MY_ROWS; r++) {
            weight_tops[r] = value_tops[r] = LS_NO_TOP;
        }
    }

    METHOD bool has_keys() const {
        return EVEN_SHARE >= 16 || first_key < KEYS;
    }

    METHOD int first_value(int panel) const {
        return (panel * 2 + warp / 4) * 64;
    }

    /* Reads no tensor. A row past the last repeats it, and is not stored. */
    METHOD void describe_rows(ls_query_tile tile, int rows) {
        const int row = static_cast<int>(threadIdx.x);
        if (row < ROWS) {
            const ls_query query = ls_query_at(&args, tile, min(row, rows - 1));
            shared.records[row] = {{}, LS_NO_TOP, LS_NO_TOP, 0, query.head};
            shared.masks[row] = query.mask;
            shared.results[row] = query.dst;
            shared.mask_factors[row] = ls_mask_factor(&args, query.head);
            shared.summed_tops[row] = LS_NO_TOP;
        }
        shared.survey.clear();
    }

    /* The rows are read twice, for their largest magnitude and then from L1. */
    METHOD void load_queries(ls_query_tile tile, int rows) {
        constexpr int LANES = ATTENTION_THREADS / ROWS;
        const int row = static_cast<int>(threadIdx.x) / LANES;
        const int size = static_cast<int>(args.k.ne[0]);
        const float *q = ls_query_at(&args, tile, min(row, rows - 1)).q;
        uint32_t largest = 0;
#pragma unroll 2
        for (int unit = threadIdx.x % LANES; unit < units_of(size); unit += LANES) {
            alignas(16) float x[UNIT_ELEMENTS];
            load_run(q, unit * UNIT_ELEMENTS, size, x);
#pragma unroll
            for (const float value : x) {
                largest = max(largest, ls_magnitude_bits(value));
            }
        }
        const ls_row_scale scale = ls_row_scale_for(largest_of_lanes<LANES>(largest), false);
        if (threadIdx.x % LANES == 0) {
            shared.factors[row] = scale.out * args.score_scale;
        }
#pragma unroll 1
        for (int unit = threadIdx.x % LANES; unit < units_of(size); unit += LANES) {
            alignas(16) float x[UNIT_ELEMENTS];
            load_run(q, unit * UNIT_ELEMENTS, size, x);
#pragma unroll
            for (float &value : x) {
                value = scale.in == 0.0F ? 0.0F : value * scale.in;
            }
            *reinterpret_cast<uint4 *>(memory + layout.q_at + panel_offset(ROWS, row, unit)) = pack_unit(x);
        }
    }

    template <int LANES> static METHOD uint32_t largest_of_lanes(uint32_t mine) {
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2) {
            mine = max(mine, __shfl_xor_sync(ALL_LANES, mine, distance));
        }
        return mine;
    }

    METHOD void measure_values(const char *values) {
        constexpr int LANES = ATTENTION_THREADS / KEYS;
        const int key = static_cast<int>(threadIdx.x) / LANES;
        const int units = units_of(static_cast<int>(args.v.ne[0]));
        uint32_t pair = 0;
#pragma unroll
        for (int i = 0; i < VALUES / UNIT_ELEMENTS / LANES; i++) {
            /* Lanes start half a panel apart, so that neighbouring keys meet in no bank. */
            const int mine = static_cast<int>(threadIdx.x) % LANES;
            const int unit = i / (8 / LANES) * 8 + mine * (8 / LANES) + i % (8 / LANES);
            const uint4 x =
                *reinterpret_cast<const uint4 *>(values + panel_offset(KEYS, key, min(unit, units - 1)));
            pair = larger_magnitudes(larger_magnitudes(pair, larger_magnitudes(x.x, x.y)),
                                     larger_magnitudes(x.z, x.w));
        }
        const int exponent =
            ls_values_exponent(largest_of_lanes<LANES>(max(pair & 0x7FFF, pair >> 16 & 0x7FFF)));
        if (threadIdx.x % LANES == 0) {
            shared.exponents[key] = exponent;
            shared.value_factors[key] = ls_values_factor(exponent);
            shared.poisons[key] = exponent == LS_VALUES_NOT_FINITE ? ls_nan() : 0.0F;
        }
    }

    METHOD void multiply_keys(const char *keys, float (&scores)[SCORES]) const {
        const uint32_t q = shared_address(memory + layout.q_at);
        const int units = units_of(static_cast<int>(args.k.ne[0]));
        if constexpr (ROWS == 64) {
            begin_products();
#pragma unroll 1
            for (int unit = 0; unit < units; unit += 2) {
                wgmma_panels(scores, panel_descriptor(q + panel_offset(ROWS, 0, unit)),
                             panel_descriptor(shared_address(keys) + panel_offset(KEYS, first_key, unit)),
                             unit);
            }
            commit_products();
        } else if (has_keys()) {
            const int lane = lane_index();
#pragma unroll 4
            for (int unit = 0; unit < units; unit += 2) {
                uint32_t a[4];
                load_matrices(
                    a, q + panel_offset(ROWS, (warp % ROW_GROUPS * 16 + lane % 16) % ROWS, unit + lane / 16));
#pragma unroll
                for (int key = 0; key < WARP_KEYS; key += 16) {
                    uint32_t b[4];
                    const int row = first_key + key + lane / 16 * 8 + lane % 8;
                    load_matrices(b, shared_address(keys) + panel_offset(KEYS, row, unit + lane / 8 % 2));
                    mma<false>(scores + key / 2, a, b[0], b[1]);
                    mma<false>(scores + key / 2 + 4, a, b[2], b[3]);
                }
            }
        }
    }

    /* Score i is of row i / 2 % 2. This is its key within the tile. */
    METHOD int key_of(int i) const {
        return first_key + i / 4 * 8 + 2 * t + i % 2;
    }

    template <bool UNEVEN, bool CAPPED> METHOD void finish_scores(float (&scores)[SCORES], int tile) {
        const int last_key = static_cast<int>(args.k.ne[1]) - 1 - tile * KEYS;
#pragma unroll
        for (int r = 0; r < MY_ROWS; r++) {
            const int row = first_row + r * 8;
            const float factor = shared.factors[row];
            const float mask_factor = shared.mask_factors[row];
            const uint16_t *mask = shared.masks[row];
            bool usable = true;
#pragma unroll
            for (int n = 0; n < SCORES / 2; n++) {
                const int i = n / 2 * 4 + r * 2 + n % 2;
                const uint16_t bits = UNEVEN && mask ? mask[tile * KEYS + min(key_of(i), last_key)] : 0;
                const bool hidden = UNEVEN && (bits == LS_F16_MINUS_INFINITY || key_of(i) > last_key);
                const float poison = shared.poisons[key_of(i)];
                const float bias = UNEVEN ? fmaf(ls_from_f16(bits), mask_factor, poison) : poison;
                const float score = ls_score(scores[i], factor, CAPPED ? args.cap : 0.0F, bias);
                usable &= hidden || ls_score_is_usable(score);
                scores[i] = hidden ? LS_HIDDEN_SCORE : score;
            }
            if (!usable) {
                atomicOr(&shared.records[row].spoiled, 1);
            }
        }
    }

    /* Returns whether this thread has raised a top. */
    METHOD bool raise_tops(const float (&scores)[SCORES]) {
        bool raised = false;
#pragma unroll
        for (int r = 0; r < MY_ROWS; r++) {
            int weight_top = weight_tops[r] + LS_ROUNDER_BITS;
            int value_top = value_tops[r] + LS_ROUNDER_BITS;
#pragma unroll
            for (int n = 0; n < SCORES / 2; n++) {
                const int i = n / 2 * 4 + r * 2 + n % 2;
                const int level = ls_level(scores[i]) + LS_ROUNDER_BITS;
                weight_top = max(weight_top, level);
                value_top = __viaddmax_s32(level, shared.exponents[key_of(i)], value_top);
            }
            if (weight_top - LS_ROUNDER_BITS > weight_tops[r] ||
                value_top - LS_ROUNDER_BITS > value_tops[r]) {
                atomicMax(&shared.records[first_row + r * 8].weight_top,
                          ls_top(weight_top - LS_ROUNDER_BITS));
                atomicMax(&shared.records[first_row + r * 8].value_top, ls_top(value_top - LS_ROUNDER_BITS));
                raised = true;
            }
        }
        return raised;
    }

    METHOD void follow_tops() {
#pragma unroll
        for (int r = 0; r < MY_ROWS; r++) {
            const ls_split_record &record = shared.records[first_row + r * 8];
            lower_digits(weights[r][0], weights[r][1], weights[r][2], weights[r][3],
                         record.weight_top - weight_tops[r]);
            weight_tops[r] = record.weight_top;
            value_tops[r] = record.value_top;
        }
#pragma unroll
        for (int n = 0; n < ROWS / 4; n++) {
            const int row = n / 2 * 8 + 2 * t + n % 2;
            const int before = shared.summed_tops[row];
            const uint32_t rise = shared.records[row].value_top - before;
            if (__any_sync(ALL_LANES, rise && before != LS_NO_TOP)) {
#pragma unroll
                for (int i = 0; i < 2 * MY_PANELS; i++) {
                    auto &digits = sums[i / 2];
                    const int at = n / 2 * 4 + i % 2 * 2 + n % 2;
                    lower_digits(digits[0][at], digits[1][at], digits[2][at], digits[3][at], rise);
                }
            }
        }
    }

    METHOD void write_weights(const float (&scores)[SCORES]) {
#pragma unroll
        for (int r = 0; r < MY_ROWS; r++) {
            uint32_t whole = 0; /* modulo 2^32 */
            uint32_t odd = 0;   /* bytes 1 and 3, summed in 16 bits each */
#pragma unroll
            for (int key = 0; key < WARP_KEYS; key += 16) {
                uint32_t word[4];
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    const int i = key / 2 + n / 2 * 4 + r * 2 + n % 2;
                    const uint32_t mantissa = ls_mantissa(scores[i]);
                    const int level = ls_level(scores[i]);
                    const uint32_t weight = ls_weight(mantissa, level, weight_tops[r]);
                    whole += weight;
                    odd += __byte_perm(weight, 0, 0x4341);
                    word[n] = ls_weight(mantissa, level + shared.exponents[key_of(i)], value_tops[r]);
                }
                transpose_bytes(word);
                char *to = memory + layout.digits_at +
                           panel_offset(0, first_row + r * 8, (first_key + key) / 16) + 4 * t;
#pragma unroll
                for (int digit = 0; digit < LS_DIGITS; digit++) {
                    *reinterpret_cast<uint32_t *>(to + digit * ROWS * PANEL_ROW) = word[digit];
                }
            }
            const uint32_t even = whole - (odd << 8);
            weights[r][0] += even & 0xFFFF;
            weights[r][1] += odd & 0xFFFF;
            weights[r][2] += even >> 16;
            weights[r][3] += odd >> 16;
        }
    }

    /* This warp's 16 values of 16 keys, as two registers of high bytes and two of low ones. */
    METHOD void split_values(uint32_t values, int first, int key, uint32_t *high, uint32_t *low) const {
        uint32_t pairs[4];
        const int unit = (first + warp % 4 * 16) / UNIT_ELEMENTS + lane_index() / 16;
        load_matrices_transposed(pairs,
                                 values + panel_offset(KEYS, lane_index() % 16, unit) + key * PANEL_ROW);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t word[4];
#pragma unroll
            for (int n = 0; n < 4; n++) {
                word[n] =
                    ls_value_bytes(ls_from_f16(static_cast<uint16_t>(pairs[half * 2 + n / 2] >> n % 2 * 16)),
                                   shared.value_factors[key + n / 2 * 8 + 2 * t + n % 2]);
            }
            transpose_bytes(word);
            low[half] = word[0] ^ 0x80808080U;
            high[half] = word[1];
        }
    }

    /* A low byte is worth a 256th of a high one, so its product lands one position down. */
    METHOD void add_values(const char *values) {
        const uint64_t digits = panel_descriptor(shared_address(memory + layout.digits_at));
#pragma unroll
        for (int panel = 0; panel < MY_PANELS; panel++) {
            if (first_value(panel) >= args.v.ne[0]) {
                break;
            }
            pin(sums[panel]);
            uint32_t high[KEYS / 32][4];
            uint32_t low[KEYS / 32][4];
#pragma unroll
            for (int step = 0; step < KEYS / 32; step++) {
                split_values(shared_address(values), first_value(panel), step * 32, high[step], low[step]);
                split_values(shared_address(values), first_value(panel), step * 32 + 16, high[step] + 2,
                             low[step] + 2);
                pin(high[step]);
                pin(low[step]);
                begin_products();
#pragma unroll
                for (int n = 0; n < 2 * LS_DIGITS - 1; n++) {
                    const int digit = n < LS_DIGITS ? n : n - LS_DIGITS + 1;
                    wgmma_bytes(sums[panel][n % LS_DIGITS], n < LS_DIGITS ? high[step] : low[step],
                                digits + digit * (ROWS * PANEL_ROW / UNIT) + step * 2);
                }
                commit_products();
            }
            await_products<0>();
            pin(sums[panel]);
        }
    }

    /* The tile is in `stage`, and a barrier has passed since. */
    METHOD void take_tile(const char *stage, int tile, bool uneven) {
        float scores[SCORES] = {};
        pin(scores);
        multiply_keys(stage, scores);
        measure_values(stage + layout.v_at);
        if constexpr (ROWS == 64) {
            await_products<0>();
            pin(scores);
        }
        __syncthreads();
        bool raised = false;
        if (has_keys()) {
            args.cap != 0.0F ? finish_scores<true, true>(scores, tile)
            : uneven         ? finish_scores<true, false>(scores, tile)
                             : finish_scores<false, false>(scores, tile);
            raised = raise_tops(scores);
        }
        raised = __syncthreads_or(raised);
        if (raised) {
            follow_tops();
        }
        if (has_keys()) {
            write_weights(scores);
        }
        publish_to_tensor_cores();
        __syncthreads();
        if (raised && threadIdx.x < ROWS) {
            shared.summed_tops[threadIdx.x] = shared.records[threadIdx.x].value_top;
        }
        add_values(stage + layout.v_at);
    }

    /* Completes the records. A barrier must follow. */
    METHOD void total_weights() {
#pragma unroll
        for (int i = 0; i < MY_ROWS * LS_DIGITS; i++) {
            int32_t sum = weights[i / LS_DIGITS][i % LS_DIGITS];
            sum += __shfl_xor_sync(ALL_LANES, sum, 1);
            sum += __shfl_xor_sync(ALL_LANES, sum, 2);
            if (t == 0) {
                atomicAdd(&shared.records[first_row + i / LS_DIGITS * 8].weight[i % LS_DIGITS], sum);
            }
        }
    }

    /* Calls visit(row, value, digits) for each of this thread's sums. */
    template <typename Visitor> METHOD void for_each_sum(int rows, Visitor visit) const {
#pragma unroll
        for (int panel = 0; panel < MY_PANELS; panel++) {
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++) {
                const int row = i / 4 * 8 + 2 * t + i % 2;
                const int value = first_value(panel) + warp % 4 * 16 + i / 2 % 2 * 8 + lane_index() / 4;
                const int32_t digits[LS_DIGITS] = {sums[panel][0][i], sums[panel][1][i], sums[panel][2][i],
                                                   sums[panel][3][i]};
                if (row < rows && value < args.v.ne[0]) {
                    visit(row, value, digits);
                }
            }
        }
    }
};

#endif
