/* The two producer warpgroups of decode attention. Together they scan the mask, and skip the tiles that no row can see.
 * For the other tiles, one loads and converts the keys, and the other the values. */
#ifndef LS_CUDA_ATTENTION_SM90_DECODE_PRODUCER_CUH
#define LS_CUDA_ATTENTION_SM90_DECODE_PRODUCER_CUH

#include "kernels/cuda/attention/sm90/decode_shared.cuh"
#include "kernels/cuda/attention/sm90/producer_reader.cuh"

/* A block takes the tiles split, split + splits, and so on, so that visible keys spread evenly over the splits. */
template <int ROWS, int KEYS, int BLOCKS, int REGISTERS> struct decode_producer {
    static constexpr int ANY_KIND = -1;
    static constexpr int TILE_VEC16S = KEYS / VEC16_ELEMENTS;
    static constexpr int SCAN_TURNS = 32;

    const ls_attention_args &args;
    const ls_sm90_layout &layout;
    sm90_shared<ROWS, KEYS> &shared;
    int rows, split;
    int which = warp_index() / 4 % 2; /* 0 for keys, 1 for values */
    const ls_sm90_pipeline &pipeline = layout.pipelines[which];
    int scanned = 0;                  /* how many of the block's tiles */
    uint32_t visible = 0, uneven = 0; /* the block mask: a bit for each tile of the last scan */

    static METHOD int thread() {
        return static_cast<int>(threadIdx.x) - CONSUMERS;
    }

    METHOD int tile_of(int turn) const {
        return split + turn * args.splits;
    }

    /* Makes the block mask of the next 32 tiles. A thread looks at 8 keys. Where heads share a mask, one row of each
     * token stands for all. */
    METHOD void scan_mask() {
        const ls_view &mask = args.mask;
        const int stride = mask.ne[2] == 1 ? layout.group : 1;
        const int turn = thread() / TILE_VEC16S;
        const int key = tile_of(scanned + turn) * KEYS + thread() % TILE_VEC16S * VEC16_ELEMENTS;
        const int count = turn < SCAN_TURNS ? min(static_cast<int>(args.k.ne[1]) - key, VEC16_ELEMENTS) : 0;
        const bool is_aligned = (low_bits(mask.data, 15) | mask.nb[1] | mask.nb[2] | mask.nb[3]) % VEC16 == 0;
        uint32_t seen = !mask.data && count > 0;
        uint32_t set = count < VEC16_ELEMENTS;
        if (mask.data && is_aligned && count == VEC16_ELEMENTS) {
            constexpr int BATCH = ROWS < 32 ? 2 : 4; /* loads in flight */
            const int ahead = SCAN_TURNS * KEYS * args.splits;
            const bool is_followed = key + ahead < static_cast<int>(args.k.ne[1]);
#pragma unroll 1
            for (int row = 0; row < rows + stride - 1; row += BATCH * stride) {
#pragma unroll
                for (int i = 0; i < BATCH; i++) {
                    const uint4 m =
                        *reinterpret_cast<const uint4 *>(shared.masks[min(row + i * stride, rows - 1)] + key);
                    if (ROWS >= 32 && is_followed) {
                        prefetch_l2(shared.masks[min(row + i * stride, rows - 1)] + key + ahead);
                    }
                    scan_mask_vec16(m, seen, set);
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
        const uint32_t bit = turn < SCAN_TURNS ? 1U << turn : 0;
        uint2(&findings)[PRODUCERS / WARP] = shared.scans[scanned / SCAN_TURNS % 2];
        const uint2 of_warp = {__reduce_or_sync(ALL_LANES, seen ? bit : 0), __reduce_or_sync(ALL_LANES, set ? bit : 0)};
        if (lane_index() == 0) {
            findings[thread() / WARP] = of_warp;
        }
        /* The two warpgroups may come here from different copies of the code, which bar.sync does not suit. Arrivals
         * take turns, so only one lane of each warp arrives, and only that lane reads. */
        mbarrier_arrive_if(lane_index() == 0, shared_address(shared.scanned.full));
        mbarrier_wait(shared_address(shared.scanned.full), scanned / SCAN_TURNS % 2);
        uint2 of_all = {};
        if (lane_index() == 0) {
#pragma unroll
            for (const uint2 &found : findings) {
                of_all = {of_all.x | found.x, of_all.y | found.y};
            }
        }
        visible = __reduce_or_sync(ALL_LANES, of_all.x);
        uneven = __reduce_or_sync(ALL_LANES, of_all.y);
        scanned += SCAN_TURNS;
    }

    /* Returns twice the number of the next visible tile, plus 1 if it is uneven. At the end it returns NO_TILE. */
    METHOD int next() {
#pragma unroll 1
        while (__builtin_expect(!visible, 0)) {
            if (tile_of(scanned) * KEYS >= static_cast<int>(args.k.ne[1])) {
                return NO_TILE;
            }
            scan_mask();
        }
        const int first = __ffs(static_cast<int>(visible)) - 1;
        visible &= visible - 1;
        return tile_of(scanned - SCAN_TURNS + first) * 2 + static_cast<int>(uneven >> first & 1);
    }

    /* The two usual kinds of cache have a loop of their own, because a producer is bound by its count of instructions
     * and branches. */
    METHOD void run(const kernel_context &ctx, char *memory, ls_query_tile queries) {
        const producer_reader<KEYS> reader(ctx, args.lists, which ? args.v : args.k, queries, pipeline.staging_pitch);
        /* The block's first tile is usually visible, so it is loaded at the same time as the mask. */
        const int guess = split * KEYS <= reader.last ? split : NO_TILE;
        if (guess != NO_TILE && !args.lists.cells) {
            reader.prefetch(guess);
        }
        pdl_wait(ctx);
        if (reader.kind == LS_F16) {
            produce<LS_F16>(reader, memory, guess);
        } else if (reader.kind == LS_Q8_0) {
            produce<LS_Q8_0>(reader, memory, guess);
        } else {
            produce<ANY_KIND>(reader, memory, guess);
        }
    }

    template <int KIND, int AT_ONCE>
    METHOD void convert(const producer_reader<KEYS> &reader, char *memory, int tile, int stage) const {
        const char *staging = memory + pipeline.staging_at;
        char *smem_tiles = memory + pipeline.at + stage * pipeline.stage_bytes;
        if (which) {
            turn_notes<KEYS> &notes = shared.notes[stage];
            reader.template convert_values<KIND, KIND == LS_F16 ? 2 : AT_ONCE>(tile, staging, smem_tiles,
                                                                               notes.exponents, notes.value_factors);
        } else {
            char *units = memory + layout.units_at + stage * layout.units_bytes;
            reader.template convert_keys<KIND, AT_ONCE>(tile, staging, smem_tiles, reinterpret_cast<float *>(units));
        }
    }

    /* Each iteration hands one tile to the consumers. Unless a second block on the SM hides the wait, the next is on its
     * way meanwhile: f16 to the next stage, if that is free, and other kinds to L2. Each consumer learns of the end at
     * its own turn, so two more iterations follow the last tile. */
    template <int KIND> METHOD void produce(const producer_reader<KEYS> &reader, char *memory, int guess) {
        const bool is_staged = KIND == ANY_KIND ? pipeline.staging_pitch != 0 : KIND != LS_F16;
        const uint32_t first_stage = shared_address(memory) + pipeline.at;
        pipeline_state<LS_MOST_VALUE_STAGES> stages(which ? shared.tiles : shared.keys, pipeline.stages);
        pipeline_state<LS_MOST_VALUE_STAGES> tiles(shared.tiles, layout.pipelines[1].stages);
        int current = NO_TILE;
        bool is_copied = false;
#pragma unroll 1
        for (int ends = -1; ends < 2;) {
            const int tile = current >> 1; /* NO_TILE stays so */
            const int wanted = ends < 0 ? guess : tile == guess ? NO_TILE : tile;
            if (is_staged && wanted != NO_TILE) {
                sync_among<WARPGROUP>(AMONG_KEY_PRODUCERS + which); /* every warp has read the tile before */
                reader.stage(wanted, shared_address(memory) + pipeline.staging_at);
            }
            if (!is_copied) {
                stages.wait_empty();
                if (KIND == LS_F16 && wanted != NO_TILE) {
                    reader.copy(wanted, first_stage + stages.stage * pipeline.stage_bytes);
                }
            }
            const int ahead = next();
            const bool is_followed = ahead != NO_TILE && ends >= 0;
            if (KIND != LS_F16 && is_followed && BLOCKS == 1) {
                reader.prefetch(ahead >> 1);
            }
            cp_async_wait_all();
            is_staged ? sync_among<WARPGROUP>(AMONG_KEY_PRODUCERS + which) : __syncwarp();
            if constexpr (KIND == LS_F16 && BLOCKS == 1) {
                auto later = stages;
                later.advance();
                is_copied = is_followed && __all_sync(ALL_LANES, mbarrier_test(later.empty(), later.phase ^ 1));
                if (is_copied) {
                    reader.copy(ahead >> 1, first_stage + later.stage * pipeline.stage_bytes);
                }
            }
            if (tile != NO_TILE) {
                if constexpr (KIND == ANY_KIND) {
                    with_cache_kind(reader.kind, [&](auto of) {
                        if constexpr (of.KIND != LS_F16 && of.KIND != LS_Q8_0) {
                            convert<of.KIND, 1>(reader, memory, tile, stages.stage);
                        }
                    });
                } else {
                    convert < KIND, REGISTERS<80 ? 1 : 2>(reader, memory, tile, stages.stage);
                }
            }
            if (ends >= 0) {
                if (which) {
                    shared.notes[tiles.stage].tile = current;
                }
                mbarrier_arrive_if(true, tiles.full());
                tiles.advance();
                stages.advance();
            }
            ends += current == NO_TILE;
            current = ahead;
        }
    }
};

#endif
