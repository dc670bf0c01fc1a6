/* The two warpgroups that feed an attention block. Together they read the mask and skip the tiles that no row can see.
 * One brings the others' keys as f16, and one their values, with the exponent of each key's. */
#ifndef LS_CUDA_ATTENTION_DECODE_PRODUCER_CUH
#define LS_CUDA_ATTENTION_DECODE_PRODUCER_CUH

#include "kernels/cuda/attention/values.cuh"

/* A block's turns are the tiles split, split + splits, ..., so that visible keys spread evenly over the splits. */
template <int ROWS, int KEYS> struct attention_loader {
    static constexpr int TILE_UNITS = KEYS / UNIT_ELEMENTS;
    static constexpr int SURVEY_TURNS = 32;

    const ls_attention_args &args;
    const ls_attention_layout &layout;
    attention_shared<ROWS, KEYS> &shared;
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
        const ls_view &mask = args.mask;
        const int stride = mask.ne[2] == 1 ? layout.group : 1;
        const int turn = thread() / TILE_UNITS;
        const int key = tile_of(surveyed + turn) * KEYS + thread() % TILE_UNITS * UNIT_ELEMENTS;
        const int count = turn < SURVEY_TURNS ? min(static_cast<int>(args.k.ne[1]) - key, UNIT_ELEMENTS) : 0;
        const bool is_aligned = (low_bits(mask.data, 15) | mask.nb[1] | mask.nb[2] | mask.nb[3]) % UNIT == 0;
        uint32_t seen = !mask.data && count > 0;
        uint32_t set = count < UNIT_ELEMENTS;
        if (mask.data && is_aligned && count == UNIT_ELEMENTS) {
            constexpr int BATCH = ROWS < 32 ? 2 : 4; /* loads in flight */
            const int ahead = SURVEY_TURNS * KEYS * args.splits;
            const bool is_followed = key + ahead < static_cast<int>(args.k.ne[1]);
#pragma unroll 1
            for (int row = 0; row < rows + stride - 1; row += BATCH * stride) {
#pragma unroll
                for (int i = 0; i < BATCH; i++) {
                    const uint4 m =
                        *reinterpret_cast<const uint4 *>(shared.masks[min(row + i * stride, rows - 1)] + key);
                    if (ROWS >= 32 && is_followed) {
                        prefetch_line(shared.masks[min(row + i * stride, rows - 1)] + key + ahead);
                    }
                    survey_unit(m, seen, set);
                }
            }
        } else if (mask.data && count > 0) {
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
        const uint32_t bit = turn < SURVEY_TURNS ? 1U << turn : 0;
        uint2(&findings)[LOADERS / WARP] = shared.surveys[surveyed / SURVEY_TURNS % 2];
        const uint2 of_warp = {__reduce_or_sync(ALL_LANES, seen ? bit : 0), __reduce_or_sync(ALL_LANES, set ? bit : 0)};
        if (lane_index() == 0) {
            findings[thread() / WARP] = of_warp;
        }
        sync_among<LOADERS>(AMONG_LOADERS);
        visible = __reduce_or_sync(ALL_LANES, findings[lane_index() % (LOADERS / WARP)].x);
        uneven = __reduce_or_sync(ALL_LANES, findings[lane_index() % (LOADERS / WARP)].y);
        surveyed += SURVEY_TURNS;
    }

    /* The next visible tile, times two, plus whether it is uneven; or NO_TILE. */
    METHOD int next() {
#pragma unroll 1
        while (!visible) {
            if (tile_of(surveyed) * KEYS >= static_cast<int>(args.k.ne[1])) {
                return NO_TILE;
            }
            survey();
        }
        const int first = __ffs(static_cast<int>(visible)) - 1;
        visible &= visible - 1;
        return tile_of(surveyed - SURVEY_TURNS + first) * 2 + static_cast<int>(uneven >> first & 1);
    }

    /* Each round hands over one tile, and starts to stage the one after it. Each summing warpgroup is told of the end
     * at its own turn, so two more rounds follow the last tile. */
    METHOD void run(const ticket &job, char *memory, ls_query_tile queries) {
        const int which = warp_index() / 4 % 2;
        const ls_attention_ring &ring = layout.rings[which];
        const cache_reader<KEYS> reader(job, args.lists, which ? args.v : args.k, queries, ring.staging_pitch);
        ring_cursor<LS_MOST_VALUE_SLOTS> slots(which ? shared.tiles : shared.keys, ring.slots);
        ring_cursor<LS_MOST_VALUE_SLOTS> tiles(shared.tiles, layout.rings[1].slots);
        reader.prefetch(split);
        await_earlier_kernels(job);
        /* The block's first tile is most often visible, so it travels with the mask. */
        const int guess = split * KEYS <= reader.last ? split : NO_TILE;
        if (guess != NO_TILE && ring.staging_pitch) {
            reader.stage(guess, shared_address(memory) + ring.staging_at);
        }
        int current = NO_TILE;
#pragma unroll 1
        for (int ends = -1; ends < 2;) {
            char *panels = memory + ring.at + slots.slot * ring.slot_bytes;
            slots.await_emptied();
            const int tile = current >> 1; /* NO_TILE stays so */
            const int wanted = ring.staging_pitch ? tile : ends < 0 ? guess : tile == guess ? NO_TILE : tile;
            if (wanted != NO_TILE) {
                reader.load(wanted, memory + ring.staging_at, panels);
            }
            const int ahead = next();
            if (ahead != NO_TILE) {
                reader.prefetch_list(ahead / 2);
            }
            await_all_copies();
            publish_to_tensor_cores();
            sync_among<WARPGROUP>(AMONG_KEY_LOADERS + which);
            if (ahead != NO_TILE && ahead / 2 != guess && ring.staging_pitch) {
                reader.stage(ahead / 2, shared_address(memory) + ring.staging_at);
            }
            if (ends >= 0) {
                if (which) {
                    if (current != NO_TILE) {
                        measure_values(panels, units_of(reader.size), shared.notes[tiles.slot]);
                    }
                    shared.notes[tiles.slot].tile = current;
                }
                arrive_if(true, tiles.filled());
                tiles.advance();
                slots.advance();
            }
            if (ring.staging_pitch) {
                await_all_copies();
                sync_among<WARPGROUP>(AMONG_KEY_LOADERS + which);
            }
            ends += current == NO_TILE;
            current = ahead;
        }
    }
};

#endif
