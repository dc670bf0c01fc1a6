/* A warp's query rows in online-softmax attention: their products with a tile of keys, their softmax and their sums.
 * Everything is in the fragments of mma.sync, which are those of wgmma too. So a lane has two rows of each 16. */
#ifndef LS_CUDA_ATTENTION_ONLINE_ROWS_CUH
#define LS_CUDA_ATTENTION_ONLINE_ROWS_CUH

#include "kernels/cuda/attention/online_block.cuh"
#include "kernels/cuda/common/lanes.cuh"

/* A weight is 2^(score - reference), as an f16. When a row's reference moves, its heaviest key gets 2^7, which keeps
 * light keys out of the subnormals. It moves again only when a weight would pass 2^15, so sums are seldom rescaled. */
constexpr float HEAVIEST_AFTER_MOVE = 7, HEAVIEST_ALLOWED = 15;

template <typename Tile> struct online_rows {
    static constexpr int KEYS = Tile::KEYS, SHARES = Tile::SHARES;
    static constexpr int BANDS = Tile::WARP_ROWS / 16;
    static constexpr int STEPS = Tile::K_SIZE / 16 / SHARES;    /* of Q.K: every SHARES-th 16 elements of a key */
    static constexpr int HELD = STEPS - Tile::STASHED / 16;     /* the steps whose queries stay in registers */
    static constexpr int VALUES = Tile::V_SIZE / SHARES;        /* of this warp */
    static constexpr int COLUMNS = VALUES < 128 ? VALUES : 128; /* of one wgmma */
    static constexpr int SLABS = VALUES / COLUMNS;
    static constexpr int QUAD = 4; /* the lanes of a row */
    static_assert(SHARES <= 2 && (SHARES == 1 || (BANDS == 1 && HELD == STEPS)), "the stash serves one purpose");

    using scores = float[BANDS][KEYS / 2];
    using weights = uint32_t[BANDS][KEYS / 16][4];

    const online_block<Tile> &block;
    int share = SHARES > 1 && block.warp >= Tile::WARPS / 2;
    int band_warp = block.warp - share * (Tile::WARPS / 2); /* among those with the same share */
    float factor;                                           /* from a product to its score */
    uint32_t queries[BANDS][HELD][4];
    float references[BANDS][2];
    float denominators[BANDS][2] = {}; /* this lane's part of them */
    float numerators[BANDS][SLABS][COLUMNS / 2] = {};

    METHOD int row_of(int lane, int band, int half) const {
        return band_warp * Tile::WARP_ROWS + band * 16 + half * 8 + lane / QUAD;
    }

    /* Whether the warp computes. Tiles of two bands are planned more than half full, so there asking gains little. */
    METHOD bool has_rows() const {
        constexpr int TEAM = Tile::WGMMA ? WARPGROUP / WARP : 1; /* the warps of one MMA */
        return BANDS > 1 || TEAM * Tile::WARP_ROWS == Tile::ROWS || (band_warp & -TEAM) * Tile::WARP_ROWS < block.rows;
    }

    /* This lane's vec16 number `i`, among COUNT that each lane of a warp has in the stash. */
    template <int COUNT, typename T> METHOD T &stashed(int warp, int i) const {
        T *stash = reinterpret_cast<T *>(block.memory + block.layout.stash_at);
        return stash[(warp * COUNT + i) * WARP + (SHARES > 1 ? fresh_lane_index() : lane_index())];
    }

    METHOD uint4 &stashed_query(int band, int step) const {
        return stashed<BANDS *(STEPS - HELD), uint4>(block.warp, (step - HELD) * BANDS + band);
    }

    /* Scales the queries and rounds them to f16, after a power of two has brought the warp's largest finite element
     * near the top of its range. It calls meanwhile() while they load. */
    template <typename Work> METHOD online_rows(const online_block<Tile> &of_block, Work meanwhile) : block(of_block) {
        float2 loaded[BANDS][STEPS][4];
#pragma unroll
        for (int row = 0; row < BANDS * 2; row++) {
            const float *q =
                block.query(row_of(lane_index(), row / 2, row % 2)).q + share * 16 + lane_index() % QUAD * 2;
            references[row / 2][row % 2] = NO_REFERENCE;
#pragma unroll
            for (int i = 0; i < STEPS * 2; i++) {
                loaded[row / 2][i / 2][i % 2 * 2 + row % 2] =
                    *reinterpret_cast<const float2 *>(q + i / 2 * SHARES * 16 + i % 2 * 8);
            }
        }
        meanwhile();
        constexpr float SMALLEST = 0x1p-100F; /* keeps both factors finite */
        float largest = SMALLEST;
#pragma unroll
        for (int i = 0; i < BANDS * STEPS * 4; i++) {
            const float2 pair = loaded[i / 4 / STEPS][i / 4 % STEPS][i % 4];
            const float size = fmaxf(fabsf(pair.x), fabsf(pair.y));
            largest = fmaxf(largest, size < INFINITY ? size : 0.0F);
        }
        largest = fmaxf(largest * fabsf(block.args.score_scale), SMALLEST);
        const int exponent = static_cast<int>(largest_in_warp(ls_bits(largest)) >> 23) - 127 - 14;
        const float scale = block.args.score_scale * ls_pow2(-exponent);
        factor = ls_pow2(exponent);
#pragma unroll
        for (int i = 0; i < BANDS * STEPS; i++) {
            const int band = i / STEPS, step = i % STEPS;
            uint32_t words[4];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                words[j] = pack_f16(loaded[band][step][j].x * scale, loaded[band][step][j].y * scale);
                if (step < HELD) {
                    queries[band][step][j] = words[j];
                }
            }
            if (step >= HELD) {
                stashed_query(band, step) = {words[0], words[1], words[2], words[3]};
            }
        }
    }

    /* Where a step starts in the keys, as an smem tile and a byte of its rows. The share adds to the second. */
    static METHOD int2 place_of_step(int step) {
        const int byte = step * SHARES * 32;
        return {byte / SMEM_TILE_ROW * Tile::SMEM_TILE_BYTES, byte % SMEM_TILE_ROW};
    }

    /* Q.K. It calls meanwhile() where that costs least. */
    template <typename Work> METHOD void multiply_keys(uint32_t keys, scores &products, Work meanwhile) {
        constexpr bool OVERLAPS = Tile::WGMMA && STEPS <= 16; /* longer queries leave no registers for it */
        if constexpr (!OVERLAPS) {
            meanwhile();
        }
        if constexpr (Tile::WGMMA) {
            const uint32_t first = static_cast<uint32_t>(smem_tile_descriptor(keys + share * 32));
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < BANDS * STEPS; i++) {
                const int2 at = place_of_step(i % STEPS);
                const uint64_t b = smem_tile_descriptor_from(first + (at.x + at.y) / VEC16);
                i % STEPS ? wgmma<KEYS>(products[i / STEPS], queries[i / STEPS][i % STEPS], b)
                          : wgmma_anew<KEYS>(products[i / STEPS], queries[i / STEPS][0], b);
            }
            wgmma_commit();
            if constexpr (OVERLAPS) {
                meanwhile();
            }
            wgmma_wait<0>();
            fence_operand(products);
        } else {
            const int lane = fresh_lane_index();
            const uint32_t first = keys + smem_tile_offset(KEYS, lane % 8 + lane / 16 * 8, lane / 8 % 2 + share * 2);
#pragma unroll
            for (int i = 0; i < BANDS * KEYS / 2; i++) {
                products[i / (KEYS / 2)][i % (KEYS / 2)] = 0;
            }
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const int2 at = place_of_step(step);
                uint32_t a[BANDS][4];
#pragma unroll
                for (int band = 0; band < BANDS; band++) {
                    const uint32_t *held = queries[band][step < HELD ? step : 0];
                    const uint4 q = step < HELD ? uint4{held[0], held[1], held[2], held[3]} : stashed_query(band, step);
                    a[band][0] = q.x, a[band][1] = q.y, a[band][2] = q.z, a[band][3] = q.w;
                }
#pragma unroll
                for (int key = 0; key < KEYS; key += 16) {
                    uint32_t b[4];
                    ldmatrix(b, (first ^ at.y) + at.x + key * SMEM_TILE_ROW);
#pragma unroll
                    for (int band = 0; band < BANDS; band++) {
                        mma(products[band] + key / 2, a[band], b[0], b[1]);
                        mma(products[band] + key / 2 + 4, a[band], b[2], b[3]);
                    }
                }
            }
        }
    }

    /* Two warps that share their rows add up their products. Both get the same bits. */
    METHOD void add_shares(float (&mine)[KEYS / 2]) const {
#pragma unroll
        for (int i = 0; i < KEYS / 2; i += 4) {
            stashed<KEYS / 8, float4>(block.warp, i / 4) = {mine[i] * factor, mine[i + 1] * factor,
                                                            mine[i + 2] * factor, mine[i + 3] * factor};
        }
        sync_among<2 * WARP>(1 + band_warp);
#pragma unroll
        for (int i = 0; i < KEYS / 2; i += 4) {
            const float4 theirs = stashed<KEYS / 8, float4>(band_warp + (1 - share) * (Tile::WARPS / 2), i / 4);
            mine[i] = mine[i] * factor + theirs.x, mine[i + 1] = mine[i + 1] * factor + theirs.y;
            mine[i + 2] = mine[i + 2] * factor + theirs.z, mine[i + 3] = mine[i + 3] * factor + theirs.w;
        }
    }

    METHOD void cap(scores &all, float pending) const {
#pragma unroll
        for (int i = 0; i < BANDS * KEYS / 2; i++) {
            float &score = all[i / (KEYS / 2)][i % (KEYS / 2)];
            const float growth = fast_exp2(score * (pending * 2 * LS_LOG2E));
            score = block.args.cap - __fdividef(2 * block.args.cap, growth + 1);
        }
    }

    /* The scores of spoiled keys become NaN, and those past the last key minus infinity. */
    METHOD void mark_keys(scores &all, int left, const uint32_t *spoiled) const {
        const int first = fresh_lane_index() % QUAD * 2;
#pragma unroll
        for (int word = 0; word * 32 < KEYS; word++) {
            const uint32_t bits = __shfl_sync(ALL_LANES, spoiled[word], 0) << (KEYS < 32 ? 32 - KEYS : 0);
            if (bits == 0 && left >= KEYS) {
                continue;
            }
#pragma unroll
            for (int i = word * 8; i < word * 8 + 8 && i < KEYS / 4; i++) {
                const int key = i / 2 * 8 + i % 2;
                const bool is_spoiled = spoiled[word] >> first >> key % 32 & 1;
#pragma unroll
                for (int row = 0; row < BANDS * 2; row++) {
                    float &score = all[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2];
                    score = key >= left - first ? -INFINITY : is_spoiled ? NAN : score;
                }
            }
        }
    }

    METHOD void add_mask(scores &all, float pending, int tile, int left) const {
        const int lane = fresh_lane_index();
        const int first = lane % QUAD * 2;
#pragma unroll
        for (int row = 0; row < BANDS * 2; row++) {
            const int number = row_of(lane, row / 2, row % 2);
            const int32_t *mask = reinterpret_cast<const int32_t *>(block.mask_of(number, tile * KEYS + first));
            const float slope = block.row(number).mask_factor;
#pragma unroll
            for (int key = 0; key < KEYS; key += 8) {
                const uint32_t pair = load_if(key < left - first, mask + key / 2, 0);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const float bias = ls_from_f16(static_cast<uint16_t>(pair >> i * 16));
                    float &score = all[row / 2][key / 2 + row % 2 * 2 + i];
                    score = fmaf(bias, slope, bias == -INFINITY ? 0.0F : score * pending);
                }
            }
        }
    }

    /* Moves the references up as far as these scores need, and rescales the sums to them. */
    METHOD void follow_maximum(const scores &all, float pending) {
        float largest[BANDS][2];
        bool is_too_heavy = false;
#pragma unroll
        for (int row = 0; row < BANDS * 2; row++) {
            const float *own = all[row / 2] + row % 2 * 2;
            float2 pair = {own[0], own[1]};
#pragma unroll
            for (int i = 4; i < KEYS / 2; i += 4) {
                pair = {fmaxf(pair.x, own[i]), fmaxf(pair.y, own[i + 1])};
            }
            largest[row / 2][row % 2] = fmaxf(pair.x, pair.y) * pending;
            is_too_heavy |= largest[row / 2][row % 2] - references[row / 2][row % 2] > HEAVIEST_ALLOWED;
        }
        if (__builtin_expect(!__any_sync(ALL_LANES, is_too_heavy), 1)) {
            return;
        }
#pragma unroll
        for (int row = 0; row < BANDS * 2; row++) {
            const int band = row / 2, half = row % 2;
            const float maximum =
                combine_lanes<QUAD>(largest[band][half], [](float a, float b) { return fmaxf(a, b); });
            const float moved = fmaxf(references[band][half], maximum - HEAVIEST_AFTER_MOVE);
            const float shrink = fast_exp2(references[band][half] - moved);
            references[band][half] = moved;
            denominators[band][half] *= shrink;
#pragma unroll
            for (int i = 0; i < VALUES / 4; i++) {
                numerators[band][i / (COLUMNS / 4)][i % (COLUMNS / 4) / 2 * 4 + half * 2 + i % 2] *= shrink;
            }
        }
    }

    /* The scores are the products times `pending`, which an even tile leaves to the multiply-add before the power. */
    METHOD void softmax(scores &all, int turn, int listed, weights &out) {
        float pending = factor;
        if constexpr (SHARES > 1) {
            add_shares(all[0]);
            pending = 1;
        }
        if (__builtin_expect(block.args.cap != 0.0F, 0)) {
            cap(all, pending);
            pending = 1;
        }
        if (__builtin_expect(listed & 1, 0)) {
            const int tile = block.tile_at(listed >> 1);
            const int left = static_cast<int>(block.args.k.ne[1]) - tile * KEYS;
            mark_keys(all, left, block.spoiled(turn));
            if (block.args.mask.data) {
                add_mask(all, pending, tile, left);
                pending = 1;
            }
        }
        follow_maximum(all, pending);
#pragma unroll
        for (int i = 0; i < BANDS * KEYS / 4; i++) {
            const int band = i / (KEYS / 4), pair = i % (KEYS / 4), half = i % 2;
            const float low = fast_exp2(fmaf(all[band][pair * 2], pending, -references[band][half]));
            const float high = fast_exp2(fmaf(all[band][pair * 2 + 1], pending, -references[band][half]));
            denominators[band][half] += low + high;
            out[band][pair / 4][pair % 4] = pack_f16(low, high);
        }
    }

    /* P.V */
    METHOD void multiply_values(uint32_t values, weights &all) {
        constexpr int SMEM_TILE_VALUES = SMEM_TILE_ROW / 2;
        values += share * (VALUES / SMEM_TILE_VALUES * Tile::SMEM_TILE_BYTES);
        if constexpr (Tile::WGMMA) {
            const uint32_t first = transposed_descriptor_low(values, Tile::SMEM_TILE_BYTES);
            fence_operand(all);
            fence_operand(numerators);
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < KEYS / 16 * BANDS * SLABS; i++) {
                const int step = i / (BANDS * SLABS), band = i / SLABS % BANDS, slab = i % SLABS;
                const int at = step * 16 * SMEM_TILE_ROW + slab * (COLUMNS / SMEM_TILE_VALUES * Tile::SMEM_TILE_BYTES);
                wgmma_transposed(numerators[band][slab], all[band][step],
                                 smem_tile_descriptor_from(first + at / VEC16));
            }
            wgmma_commit();
            wgmma_wait<0>();
            fence_operand(numerators);
        } else {
            const int lane = fresh_lane_index();
            const uint32_t first = values + smem_tile_offset(KEYS, lane % 16, lane / 16);
#pragma unroll
            for (int i = 0; i < KEYS / 16 * (VALUES / 16); i++) {
                const int step = i / (VALUES / 16), value = i % (VALUES / 16) * 16;
                uint32_t b[4];
                ldmatrix_trans(b, (first ^ value % SMEM_TILE_VALUES * 2) +
                                      value / SMEM_TILE_VALUES * Tile::SMEM_TILE_BYTES + step * 16 * SMEM_TILE_ROW);
#pragma unroll
                for (int band = 0; band < BANDS; band++) {
                    float *sums = numerators[band][value / COLUMNS] + value % COLUMNS / 2;
                    mma(sums, all[band][step], b[0], b[1]);
                    mma(sums + 4, all[band][step], b[2], b[3]);
                }
            }
        }
    }

    /* Stores the results, or with split-KV this split's sums. */
    METHOD void store(const kernel_context &ctx) const {
        const ls_attention_args &args = block.args;
        const int lane = fresh_lane_index();
#pragma unroll
        for (int row = 0; row < BANDS * 2; row++) {
            const int band = row / 2, half = row % 2;
            const float denominator = add_lanes<QUAD>(denominators[band][half]);
            const int number = block.row(row_of(lane, band, half)).number;
            if (number < 0) {
                continue;
            }
            float *to = args.dst + static_cast<int64_t>(number) * Tile::V_SIZE;
            float scale = 1;
            if (args.splits == 1) {
                scale = online_result_scale(args, number, references[band][half], denominator);
            } else {
                to = reinterpret_cast<float *>(ctx.scratch) +
                     (number * args.splits + block.split) * ls_online_split_floats(&args);
                if (lane % QUAD + share == 0) {
                    *reinterpret_cast<float2 *>(to + Tile::V_SIZE) = {references[band][half], denominator};
                }
            }
            to += share * VALUES + lane % QUAD * 2;
#pragma unroll
            for (int value = 0; value < VALUES; value += 8) {
                const float *sums = numerators[band][value / COLUMNS] + value % COLUMNS / 2 + half * 2;
                *reinterpret_cast<float2 *>(to + value) = {sums[0] * scale, sums[1] * scale};
            }
        }
    }
};

#endif
