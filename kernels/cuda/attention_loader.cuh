/* The warpgroup that feeds an attention block. It reads the mask, skips the tiles of keys that no row can see, and
 * hands over the others as f16, with the exponent of each key's values. */
#ifndef LS_CUDA_ATTENTION_LOADER_CUH
#define LS_CUDA_ATTENTION_LOADER_CUH

#include "kernels/cuda/attention_cache.cuh"
#include "kernels/cuda/ring.cuh"

constexpr int SUMMERS = 2 * WARPGROUP; /* the block's other threads, which come first */
constexpr int STAGES = 2;
constexpr int NO_TILE = -1;
enum named_barrier { AMONG_SUMMERS = 1, AMONG_LOADERS };

/* What goes with the keys and values in a stage. */
template <int KEYS> struct tile_notes {
    int tile;   /* NO_TILE after the last */
    int uneven; /* its mask is not all zeros, or it runs past the last cell */
    /* A key whose values are not finite adds NaN to its scores. */
    alignas(8) int exponents[KEYS];
    alignas(8) float value_factors[KEYS], poisons[KEYS];
};

template <int ROWS, int KEYS> struct attention_shared {
    ring_barriers<STAGES> stages;
    tile_notes<KEYS> notes[STAGES];
    uint2 surveys[2][WARPGROUP / WARP];
    ls_split_record records[ROWS];
    const float *queries[ROWS];
    const uint16_t *masks[ROWS];
    float *results[ROWS];
    float factors[ROWS], mask_factors[ROWS];
    alignas(8) int summed_tops[ROWS]; /* the value top that a row's sums stand under */
};

template <int LANES> DEVICE uint32_t largest_of_lanes(uint32_t mine) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
        mine = max(mine, __shfl_xor_sync(ALL_LANES, mine, distance));
    }
    return mine;
}

/* A block's turns are the tiles split, split + splits, ..., so that visible keys spread evenly over the splits. */
template <int ROWS, int KEYS> struct attention_loader {
    static constexpr int TILE_UNITS = KEYS / UNIT_ELEMENTS;
    static constexpr int SURVEY_TURNS = WARPGROUP / TILE_UNITS;

    const ls_attention_args &args;
    const ls_attention_layout &layout;
    attention_shared<ROWS, KEYS> &shared;
    char *memory;
    ls_query_tile queries;
    int rows, split;
    int surveyed = 0;                 /* turns */
    uint32_t visible = 0, uneven = 0; /* a bit for each turn of the last survey */

    static METHOD int thread() {
        return static_cast<int>(threadIdx.x) - SUMMERS;
    }

    METHOD int tile_of(int turn) const {
        return split + turn * args.splits;
    }

    /* A thread looks at 8 keys. Where heads share a mask, one row of each token stands for all. */
    METHOD void survey() {
        constexpr uint32_t HIDDEN = LS_F16_MINUS_INFINITY * BOTH;
        const ls_view &mask = args.mask;
        const int stride = mask.ne[2] == 1 ? layout.group : 1;
        const int key =
            tile_of(surveyed + thread() / TILE_UNITS) * KEYS + thread() % TILE_UNITS * UNIT_ELEMENTS;
        const int count = min(static_cast<int>(args.k.ne[1]) - key, UNIT_ELEMENTS);
        const bool is_aligned = (low_bits(mask.data, 15) | mask.nb[1] | mask.nb[2] | mask.nb[3]) % UNIT == 0;
        uint32_t seen = !mask.data && count > 0;
        uint32_t set = count < UNIT_ELEMENTS;
        if (mask.data && is_aligned && count == UNIT_ELEMENTS) {
            constexpr int BATCH = ROWS / 8; /* loads in flight */
#pragma unroll 1
            for (int row = 0; row < rows + stride - 1; row += BATCH * stride) {
#pragma unroll
                for (int i = 0; i < BATCH; i++) {
                    const uint4 m =
                        *reinterpret_cast<const uint4 *>(shared.masks[min(row + i * stride, rows - 1)] + key);
                    seen |= (m.x ^ HIDDEN) | (m.y ^ HIDDEN) | (m.z ^ HIDDEN) | (m.w ^ HIDDEN);
                    set |= m.x | m.y | m.z | m.w;
                }
            }
        } else if (mask.data) {
#pragma unroll 1
            for (int row = 0; row < rows + stride - 1; row += stride) {
#pragma unroll 1
                for (int i = 0; i < count; i++) {
                    const uint32_t m = shared.masks[min(row, rows - 1)][key + i];
                    seen |= m ^ LS_F16_MINUS_INFINITY;
                    set |= m;
                }
            }
        }
        const uint32_t bit = 1U << thread() / TILE_UNITS;
        uint2(&findings)[WARPGROUP / WARP] = shared.surveys[surveyed / SURVEY_TURNS % 2];
        const uint2 of_warp = {__reduce_or_sync(ALL_LANES, seen ? bit : 0),
                               __reduce_or_sync(ALL_LANES, set ? bit : 0)};
        if (lane_index() == 0) {
            findings[thread() / WARP] = of_warp;
        }
        sync_among<AMONG_LOADERS, WARPGROUP>();
        visible = findings[0].x | findings[1].x | findings[2].x | findings[3].x;
        uneven = findings[0].y | findings[1].y | findings[2].y | findings[3].y;
        surveyed += SURVEY_TURNS;
    }

    /* The next visible tile, times two, plus whether it is uneven; or NO_TILE. */
    METHOD int next() {
#pragma unroll 1
        while (!visible) {
            if (tile_of(surveyed) * KEYS >= args.k.ne[1]) {
                return NO_TILE;
            }
            survey();
        }
        const int first = __ffs(static_cast<int>(visible)) - 1;
        visible &= visible - 1;
        return tile_of(surveyed - SURVEY_TURNS + first) * 2 + static_cast<int>(uneven >> first & 1);
    }

    METHOD void measure_values(const char *values, tile_notes<KEYS> &notes) const {
        constexpr int LANES = WARPGROUP / KEYS;
        constexpr int RUN = PANEL_UNITS / LANES; /* so that neighbouring keys meet in no bank */
        const int key = thread() / LANES;
        const int units = units_of(static_cast<int>(args.v.ne[0]));
        uint32_t pair = 0;
#pragma unroll 1
        for (int first = thread() % LANES * RUN; first < units; first += PANEL_UNITS) {
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                const uint4 x = *reinterpret_cast<const uint4 *>(
                    values + panel_offset(KEYS, key, min(first + i, units - 1)));
                pair = larger_magnitudes(
                    pair, larger_magnitudes(larger_magnitudes(x.x, x.y), larger_magnitudes(x.z, x.w)));
            }
        }
        const int exponent =
            ls_values_exponent(largest_of_lanes<LANES>(max(pair & 0x7FFF, pair >> 16 & 0x7FFF)));
        if (thread() % LANES == 0) {
            notes.exponents[key] = exponent;
            notes.value_factors[key] = ls_values_factor(exponent);
            notes.poisons[key] = exponent == LS_VALUES_NOT_FINITE ? ls_nan() : 0.0F;
        }
    }

    /* Calls visit(reader, which) for the keys and then the values, in a loop that keeps the code short. */
    template <typename Visitor> METHOD void for_keys_and_values(Visitor visit) const {
#pragma unroll 1
        for (int which = 0; which < 2; which++) {
            visit(cache_reader<KEYS>(which ? args.v : args.k, queries, layout.staging_pitch[which]), which);
        }
    }

    /* Each round hands over one tile, and starts to stage the one after it. */
    METHOD void run(const ticket &job) {
        ring_cursor<STAGES> ring(shared.stages, STAGES);
        const bool is_staged = layout.staging_pitch[0] || layout.staging_pitch[1];
        for_keys_and_values([&](const auto &reader, int) { reader.prefetch(split); });
        await_earlier_kernels(job);
        int current = NO_TILE;
#pragma unroll 1
        do {
            char *stage = memory + ring.slot * layout.stage_bytes;
            if (current != NO_TILE) {
                ring.await_emptied();
                for_keys_and_values([&](const auto &reader, int which) {
                    reader.load(current / 2, memory + layout.staging_at[which], stage + which * layout.v_at);
                });
            }
            const int ahead = next();
            /* With few rows nobody else reads these cells, and one tile on its way would not fill the bus. */
            const int wanted = !is_staged
                                   ? ahead / 2
                                   : tile_of(surveyed - SURVEY_TURNS + __ffs(static_cast<int>(visible)) - 1);
            if (ROWS < 64 && (is_staged ? visible : ahead != NO_TILE)) {
                for_keys_and_values([&](const auto &reader, int) { reader.prefetch(wanted); });
            }
            await_all_copies();
            publish_to_tensor_cores();
            sync_among<AMONG_LOADERS, WARPGROUP>();
            if (ahead != NO_TILE && is_staged) {
                for_keys_and_values([&](const auto &reader, int which) {
                    reader.stage(ahead / 2, shared_address(memory) + layout.staging_at[which]);
                });
            }
            if (current != NO_TILE) {
                measure_values(stage + layout.v_at, shared.notes[ring.slot]);
                hand_over(ring, current / 2, current % 2);
            }
            if (is_staged) {
                await_all_copies();
                sync_among<AMONG_LOADERS, WARPGROUP>();
            }
            current = ahead;
        } while (current != NO_TILE);
        ring.await_emptied();
        hand_over(ring, NO_TILE, 0);
    }

    METHOD void hand_over(ring_cursor<STAGES> &ring, int tile, int is_uneven) const {
        if (thread() == 0) {
            shared.notes[ring.slot].tile = tile;
            shared.notes[ring.slot].uneven = is_uneven;
        }
        arrive_if(true, ring.filled());
        ring.advance();
    }
};

#endif
