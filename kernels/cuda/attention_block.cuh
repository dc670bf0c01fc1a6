/* The two warpgroups that sum an attention block: ROWS query rows of one KV head, against its share of the
 * keys, KEYS at a time. The arithmetic is in kernels/numerics/attention.h.
 *
 * For each tile: scores on tensor cores, with a thread holding a few rows for many keys; the rows' tops are
 * raised; the weights go to shared memory as four planes of bytes; and wgmma adds values times bytes to
 * integer sums, with a thread holding a few values for many rows. Within 16 keys the bytes lie in the order
 * 2t, 2t + 1, 2t + 8, 2t + 9 for t = 0..3, which is how both the scores and the transposed values reach
 * thread t. */
#ifndef LS_CUDA_ATTENTION_BLOCK_CUH
#define LS_CUDA_ATTENTION_BLOCK_CUH

#include "kernels/cuda/attention_loader.cuh"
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

template <int ROWS, int VALUES, int KEYS> struct attention_block {
    /* For scores, warps form a grid of row groups and key groups. With few keys, some have none. */
    static constexpr int Q_ROWS = ROWS < 16 ? 16 : ROWS;
    static constexpr int ROW_GROUPS = Q_ROWS / 16;
    static constexpr int MY_ROWS = ROWS < 16 ? 1 : 2;
    static constexpr int EVEN_SHARE = KEYS * ROW_GROUPS * WARP / SUMMERS;
    static constexpr int WARP_KEYS = EVEN_SHARE < 16 ? 16 : EVEN_SHARE;
    static constexpr int SCORES = WARP_KEYS / 2;
    /* For sums, a warpgroup takes every other panel of 64 values. */
    static constexpr int MY_PANELS = VALUES / 128;
    static_assert(KEYS <= PANEL_ROW && KEYS % 32 == 0, "a row's bytes for one tile fit one panel");
    static_assert(ROWS < 64 || WARP_KEYS == 64, "wgmma_panels gives 64 columns");

    const ls_attention_args &args;
    const ls_attention_layout &layout;
    attention_shared<ROWS, KEYS> &shared;
    char *memory;
    const tile_notes<KEYS> *notes = shared.notes;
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

    /* The rows are read twice, for their largest magnitude and then from L1. */
    template <bool ALIGNED> METHOD void load_queries() {
        constexpr int LANES = SUMMERS / ROWS;
        constexpr int BATCH = ALIGNED && LANES < 16 ? 16 / LANES : 1; /* a head of 128 travels at once */
        const int row = static_cast<int>(threadIdx.x) / LANES;
        const int size = static_cast<int>(args.k.ne[0]);
        uint32_t largest = 0;
        ls_row_scale scale = {};
#pragma unroll 1
        for (int pass = 0; pass < 2; pass++) {
#pragma unroll 1
            for (int first = threadIdx.x % LANES; first < units_of(size); first += BATCH * LANES) {
                float x[BATCH][UNIT_ELEMENTS];
#pragma unroll
                for (int i = 0; i < BATCH; i++) {
                    load_run<ALIGNED>(shared.queries[row], (first + i * LANES) * UNIT_ELEMENTS, size, 0.0F,
                                      x[i]);
                }
#pragma unroll
                for (int i = 0; i < BATCH; i++) {
#pragma unroll
                    for (float &value : x[i]) {
                        largest = max(largest, ls_magnitude_bits(value));
                        value = scale.in == 0.0F ? 0.0F : value * scale.in;
                    }
                    if (first + i * LANES < units_of(size)) {
                        *reinterpret_cast<uint4 *>(memory + layout.q_at +
                                                   panel_offset(ROWS, row, first + i * LANES)) =
                            pack_unit(x[i]);
                    }
                }
            }
            scale = ls_row_scale_for(largest_of_lanes<LANES>(largest), false);
        }
        if (threadIdx.x % LANES == 0) {
            shared.factors[row] = scale.out * args.score_scale;
        }
    }

    METHOD void multiply_keys(const char *keys, float (&scores)[SCORES]) const {
        const uint32_t q = shared_address(memory + layout.q_at);
        const int units = units_of(static_cast<int>(args.k.ne[0]));
        if constexpr (ROWS == 64) {
            const uint64_t a = panel_descriptor(q);
            const uint64_t b = panel_descriptor(shared_address(keys) + first_key * PANEL_ROW);
            const auto step = [&](int unit) {
                wgmma_panels(scores, a + panel_offset(ROWS, 0, unit) / UNIT,
                             b + panel_offset(KEYS, 0, unit) / UNIT, unit);
            };
            pin(scores);
            if (units == 16) { /* a loop spends longer on addresses than on the products */
                begin_products();
#pragma unroll
                for (int unit = 0; unit < 16; unit += 2) {
                    step(unit);
                }
                commit_products();
                await_products<0>();
            } else {
#pragma unroll 1
                for (int unit = 0; unit < units; unit += 2) {
                    begin_products();
                    step(unit);
                    commit_products();
                }
                await_products<0>();
            }
            pin(scores);
        } else if (has_keys()) {
            const int lane = lane_index();
#pragma unroll 2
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
            const uint16_t *mask = shared.masks[row] + tile * KEYS + key_of(0);
            const bool is_masked = shared.masks[row];
            bool usable = true;
#pragma unroll
            for (int n = 0; n < SCORES / 2; n++) {
                const int i = n / 2 * 4 + r * 2 + n % 2;
                const uint16_t bits =
                    UNEVEN ? load_if(is_masked && key_of(i) <= last_key, mask + (key_of(i) - key_of(0))) : 0;
                const bool hidden = UNEVEN && (bits == LS_F16_MINUS_INFINITY || key_of(i) > last_key);
                const float poison = notes->poisons[key_of(i)];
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
                value_top = __viaddmax_s32(level, notes->exponents[key_of(i)], value_top);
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
                    word[n] = ls_weight(mantissa, level + notes->exponents[key_of(i)], value_tops[r]);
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
    METHOD void split_values(const uint32_t (&pairs)[4], int key, uint32_t *high, uint32_t *low) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t word[4];
#pragma unroll
            for (int n = 0; n < 4; n++) {
                word[n] =
                    ls_value_bytes(ls_from_f16(static_cast<uint16_t>(pairs[half * 2 + n / 2] >> n % 2 * 16)),
                                   notes->value_factors[key + n / 2 * 8 + 2 * t + n % 2]);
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
            const int unit = (first_value(panel) + warp % 4 * 16) / UNIT_ELEMENTS + lane_index() / 16;
            const uint32_t mine = shared_address(values) + panel_offset(KEYS, lane_index() % 16, unit);
            uint32_t pairs[2][4];
            load_matrices_transposed(pairs[0], mine);
            load_matrices_transposed(pairs[1], mine + 16 * PANEL_ROW);
            pin(sums[panel]);
            uint32_t high[KEYS / 32][4];
            uint32_t low[KEYS / 32][4];
#pragma unroll
            for (int step = 0; step < KEYS / 32; step++) {
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const int key = step * 32 + half * 16;
                    split_values(pairs[half], key, high[step] + 2 * half, low[step] + 2 * half);
                    if (key + 32 < KEYS) {
                        load_matrices_transposed(pairs[half], mine + (key + 32) * PANEL_ROW);
                    }
                }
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

    METHOD void take_tile(const char *stage, int tile, bool uneven) {
        float scores[SCORES] = {};
        multiply_keys(stage, scores);
        bool raised = false;
        if (has_keys()) {
            args.cap != 0.0F ? finish_scores<true, true>(scores, tile)
            : uneven         ? finish_scores<true, false>(scores, tile)
                             : finish_scores<false, false>(scores, tile);
            raised = raise_tops(scores);
        }
        raised = any_among<AMONG_SUMMERS, SUMMERS>(raised);
        int summed_top = 0;
        if (raised) {
            follow_tops();
            summed_top = shared.records[threadIdx.x % ROWS].value_top;
        }
        if (has_keys()) {
            write_weights(scores);
        }
        publish_to_tensor_cores();
        sync_among<AMONG_SUMMERS, SUMMERS>();
        if (raised && threadIdx.x < ROWS) {
            shared.summed_tops[threadIdx.x] = summed_top;
        }
        add_values(stage + layout.v_at);
    }

    METHOD void run(const ticket &job) {
        await_earlier_kernels(job);
        is_in_runs(args.q) ? load_queries<true>() : load_queries<false>();
        publish_to_tensor_cores();
        sync_among<AMONG_SUMMERS, SUMMERS>();
#pragma unroll 1
        for (ring_cursor<STAGES> ring(shared.stages, STAGES);; ring.advance()) {
            ring.await_filled();
            notes = &shared.notes[ring.slot];
            if (notes->tile == NO_TILE) {
                break;
            }
            take_tile(memory + ring.slot * layout.stage_bytes, notes->tile, notes->uneven);
            __syncwarp();
            arrive_if(lane_index() == 0, ring.emptied());
        }
        total_weights();
        sync_among<AMONG_SUMMERS, SUMMERS>();
    }

    /* Completes the records. */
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

    /* Calls visit(exists, row, value, digits) for each of this thread's sums. */
    template <typename Visitor> METHOD void for_each_sum(int rows, Visitor visit) const {
#pragma unroll
        for (int panel = 0; panel < MY_PANELS; panel++) {
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++) {
                const int row = i / 4 * 8 + 2 * t + i % 2;
                const int value = first_value(panel) + warp % 4 * 16 + i / 2 % 2 * 8 + lane_index() / 4;
                const int32_t digits[LS_DIGITS] = {sums[panel][0][i], sums[panel][1][i], sums[panel][2][i],
                                                   sums[panel][3][i]};
                visit(row < rows && value < static_cast<int>(args.v.ne[0]), row, value, digits);
            }
        }
    }
};

#endif
