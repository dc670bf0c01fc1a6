/* The Q.K and softmax of decode attention. They turn a tile of keys into the limbs of their weights, and add to the
 * denominators. A thread holds one row for many keys. The arithmetic is in kernels/numerics/attention.h. */
#ifndef LS_CUDA_ATTENTION_DECODE_SOFTMAX_CUH
#define LS_CUDA_ATTENTION_DECODE_SOFTMAX_CUH

#include "kernels/cuda/attention/decode/block.cuh"
#include "kernels/cuda/attention/weights.cuh"

template <typename Shape> struct decode_softmax {
    static constexpr int ROWS = Shape::ROWS, KEYS = Shape::KEYS;
    /* The warps form a grid of row groups and key groups. With few rows or keys, some warps get none. */
    static constexpr int ROW_GROUPS = ROWS < 24 ? ROWS / 8 : (ROWS + 31) / 32 * 4;
    static constexpr int EVEN_SHARE = KEYS * ROW_GROUPS / Shape::SCORING_WARPS;
    static constexpr int WARP_KEYS = EVEN_SHARE < 16 ? 16 : EVEN_SHARE;
    static constexpr bool OWNS_ROWS = EVEN_SHARE == KEYS;
    static constexpr int COUNT = WARP_KEYS / 4;
    static constexpr int USUAL_PARTS = (Shape::K_SIZE + LS_HEAD_PART - 1) / LS_HEAD_PART;
    using tile_scores = row_scores<COUNT>;
    using part_sums = float[2 * COUNT];
    /* Neighbouring threads share a query. A tile of 24 or 48 rows leaves the last warps without one. */
    using query = query_converter<ROWS, Shape::SCORING_WARPS * WARP / (8 * ROW_GROUPS), Shape::K_SIZE,
                                  Shape::HOLDS_QUERIES, Shape::FIRST_SCORING_WARP * WARP>;

    const decode_block<Shape> &block;
    decode_shared<Shape> &shared = block.shared;
    int warp = warp_index() - Shape::FIRST_SCORING_WARP;
    int warp_row = (warp & (ROW_GROUPS - 1)) * 8;
    int warp_key = OWNS_ROWS ? 0 : warp / ROW_GROUPS * WARP_KEYS;
    row_weights weights;
    uint32_t held[Shape::HOLDS_QUERIES ? 2 * query::HELD : 1][4] = {}; /* A operands, two for each vec16 of the query */

    static METHOD bool has_query() {
        return (ROWS != 24 && !Shape::WGMMA) || query::row() < ROWS;
    }

    static METHOD bool leads_row() {
        return has_query() && query::vec16_of(0) == 0;
    }

    /* Calls meanwhile() while the query is on its way. The main loop's first barrier shows it to the other warps. */
    template <typename Work> METHOD void take_query(const ls_query &at, Work meanwhile) {
        const query own(at.q, block.k_size(), is_in_runs(block.args.q));
        const float sink = load_if(block.args.sinks, block.args.sinks + at.head, -INFINITY);
        meanwhile();
        if (ROWS != 8 * ROW_GROUPS && !has_query()) {
            return;
        }
        shared.sinks[query::row()] = sink * LS_LOG2E;
        float &factor = shared.factors[query::row()];
        if constexpr (Shape::HOLDS_QUERIES) {
            int n = 0;
            factor = own.split(block.args.score_scale, [&](int, uint4 high, uint4 low) {
                held[n][0] = high.x, held[n][1] = low.x, held[n][2] = high.y, held[n++][3] = low.y;
                held[n][0] = high.z, held[n][1] = low.z, held[n][2] = high.w, held[n++][3] = low.w;
            });
        } else {
            factor = own.convert(block.memory, block.args.score_scale);
        }
    }

    METHOD int row() const {
        return warp_row + (block.lane() >> 2);
    }

    METHOD int first_key() const {
        return warp_key + (block.lane() & 3) * 2;
    }

    METHOD bool has_scores() const {
        return (EVEN_SHARE >= 16 || warp_key < KEYS) && (ROWS == 8 || warp_row < block.rows);
    }

    METHOD int smem_tiles_in(int part) const {
        return min(ls_smem_tiles_of(block.k_size()) - part * PART_SMEM_TILES, PART_SMEM_TILES);
    }

    METHOD uint32_t queries_of(int part) const {
        return shared_address(block.memory) + part * PART_SMEM_TILES * 2 * ROWS * SMEM_TILE_ROW;
    }

    /* The order along K is free, so a lane reads the same vec16s of a key that it holds of its query. */
    METHOD void sum_held(uint32_t keys, part_sums &sums) const {
        const int offset = smem_tile_offset(KEYS, block.lane() >> 2, (block.lane() & 3) * 2);
#pragma unroll
        for (int n = 0; n < query::HELD * KEYS / 8; n++) {
            /* Four chains of MMAs hide their latency, and more would only take registers. */
            const int i = n / 4 % query::HELD;
            const int key = (n / 4 / query::HELD * 4 + n % 4) * 8;
            const uint4 b =
                *shared_pointer<uint4>(keys + (offset ^ i % 2 * VEC16) + (i / 2 * KEYS + key) * SMEM_TILE_ROW);
            mma(sums + key / 2, held[2 * i], b.x, b.y);
            mma(sums + key / 2, held[2 * i + 1], b.z, b.w);
        }
    }

    METHOD void sum_by_mma(int part, uint32_t keys, part_sums &sums) const {
        keys += part * PART_SMEM_TILES * KEYS * SMEM_TILE_ROW;
        const int q_offset = smem_tile_offset(2 * ROWS, 2 * warp_row + (block.lane() & 15), block.lane() >> 4);
        const int k_offset =
            smem_tile_offset(KEYS, warp_key + (block.lane() >> 4) * 8 + (block.lane() & 7), block.lane() >> 3 & 1);
        /* Unrolled for 64 keys, the loads would take all the registers. */
#pragma unroll(COUNT > 8 ? 1 : PART_BLOCKS)
        for (int first = 0; first < PART_VEC16S; first += BLOCK_VEC16S) {
            if (first == SMEM_TILE_VEC16S && smem_tiles_in(part) == 1) {
                break;
            }
#pragma unroll
            for (int i = 0; i < BLOCK_VEC16S; i += 2) {
                const int swizzle = ((first & 7) + i) * VEC16;
                uint32_t a[4];
                ldmatrix(a, queries_of(part) + (q_offset ^ swizzle) + (first >> 3) * 2 * ROWS * SMEM_TILE_ROW);
#pragma unroll
                for (int key = 0; key < WARP_KEYS; key += 16) {
                    uint32_t b[4];
                    ldmatrix(b, keys + (k_offset ^ swizzle) + ((first >> 3) * KEYS + key) * SMEM_TILE_ROW);
                    mma(sums + key / 2, a, b[0], b[1]);
                    mma(sums + key / 2 + 4, a, b[2], b[3]);
                }
            }
        }
    }

    template <int SMEM_TILES> METHOD void start_wgmmas(int part, uint32_t keys, part_sums &sums) const {
        const uint64_t a = smem_tile_descriptor(queries_of(part) + warp_row / 32 * 64 * SMEM_TILE_ROW);
        const uint64_t b = smem_tile_descriptor(keys + part * PART_SMEM_TILES * KEYS * SMEM_TILE_ROW);
#pragma unroll
        for (float &sum : sums) {
            asm volatile("" : "=f"(sum)); /* the first wgmma ignores them */
        }
        wgmma_fence();
#pragma unroll
        for (int vec16 = 0; vec16 < SMEM_TILES * SMEM_TILE_VEC16S; vec16 += 2) {
            wgmma_smem_tiles(sums, a + smem_tile_offset(2 * ROWS, 0, vec16) / VEC16,
                             b + smem_tile_offset(KEYS, 0, vec16) / VEC16, vec16);
        }
        wgmma_commit();
    }

    METHOD void multiply(uint32_t keys, int buffer, tile_scores &scores) const {
        const float *units = block.units(buffer) + first_key();
        if constexpr (Shape::WGMMA && Shape::IS_USUAL) {
            part_sums sums[USUAL_PARTS];
#pragma unroll
            for (int part = 0; part < USUAL_PARTS; part++) {
                start_wgmmas<Shape::K_SIZE == 64 ? 1 : PART_SMEM_TILES>(part, keys, sums[part]);
            }
            wgmma_wait<0>();
            fence_operand(sums);
#pragma unroll
            for (int part = 0; part < USUAL_PARTS; part++) {
                scores.add_part(sums[part], units + part * KEYS);
            }
        } else if (Shape::WGMMA || has_scores()) {
            int part = 0;
            /* Turing has no registers to spare for several parts at a time. */
#pragma unroll(Shape::IS_USUAL && (HAS_CP_ASYNC || USUAL_PARTS <= 4) ? USUAL_PARTS : 1)
            do {
                part_sums sums = {};
                if constexpr (Shape::WGMMA) {
                    smem_tiles_in(part) == 2 ? start_wgmmas<2>(part, keys, sums) : start_wgmmas<1>(part, keys, sums);
                    wgmma_wait<0>();
                    fence_operand(sums);
                } else if constexpr (Shape::HOLDS_QUERIES) {
                    sum_held(keys, sums);
                } else {
                    sum_by_mma(part, keys, sums);
                }
                scores.add_part(sums, units + part * KEYS);
            } while (++part < parts_of(block.k_size()));
        }
    }

    METHOD bool apply_mask(int tile, float factor, tile_scores &scores) const {
        const int left = block.key_count() - tile * KEYS - first_key();
        const uint16_t *mask = shared.masks[row()];
        const int loaded = mask ? left : 0;
        uint16_t entries[COUNT];
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            entries[n] = load_if(scores.key_of(n) < loaded, mask + (tile * KEYS + first_key()) + scores.key_of(n));
        }
        return scores.mask(factor, shared.mask_factors[row()],
                           [&](int n) { return scores.key_of(n) < left ? ls_from_f16(entries[n]) : -INFINITY; });
    }

    /* Turns the products into scores, and returns their highest exponents. */
    METHOD int2 rate(int listed, int buffer, tile_scores &scores) const {
        const float factor = scores.template squash<2>(shared.factors[row()], block.args.cap);
        scores.load_exponents(shared.notes[buffer].exponents + first_key());
        bool sound = true;
        if (listed & 1) {
            sound = apply_mask(block.tile_at(listed >> 1), factor, scores);
        } else {
            scores.scale(factor);
        }
        const score_range range = scores.range();
        if (__builtin_expect(!(sound & range.is_safe), 0) && !(sound & scores.is_sound(range, listed & 1))) {
            atomicOr(&shared.records[row()].spoiled, 1);
        }
        return range.peaks;
    }

    METHOD void weigh(const tile_scores &scores, int buffer, uint32_t rise) {
        if (warp_key == 0) {
            shared.rises[buffer][row()] = static_cast<uint8_t>(rise);
        }
        __syncwarp();
        weights.write<ROWS, HAS_TMA>(
            scores, block.limbs(buffer) + weights.offset_of_lane<ROWS, HAS_TMA>(block.lane(), warp_row, warp_key));
    }

    /* Scores the keys of one turn, and writes the weights' limbs. The warps that share a row agree on its tops through
     * its record. */
    METHOD void run(uint32_t keys, int listed, int buffer) {
        tile_scores scores;
        multiply(keys, buffer, scores);
        if constexpr (OWNS_ROWS) {
            if (has_scores()) {
                const int2 peaks = rate(listed, buffer, scores);
                const auto risen = [](int top, int peak) { return ls_top(largest_of_lanes<4>(max(top, peak))); };
                uint32_t rise = 0;
                if (__builtin_expect(__any_sync(ALL_LANES, weights.is_under(peaks)), 0)) {
                    rise = weights.follow({risen(weights.tops.x, peaks.x), risen(weights.tops.y, peaks.y)});
                }
                weigh(scores, buffer, rise);
            }
        } else {
            ls_split_record &record = shared.records[row()];
            if (const int2 peaks = has_scores() ? rate(listed, buffer, scores) : weights.tops;
                weights.is_under(peaks)) {
                atomicMax(&record.weight_top, ls_top(peaks.x));
                atomicMax(&record.value_top, ls_top(peaks.y));
            }
            __syncthreads();
            if (has_scores()) {
                const int2 tops = *reinterpret_cast<const int2 *>(&record.weight_top);
                weigh(scores, buffer, weights.is_under(tops) ? weights.follow(tops) : 0);
            }
        }
    }

    /* Adds the threads' denominators to the rows' records. Each lane adds one limb. */
    METHOD void total_weights() {
        const int t = block.lane() & 3;
        weights.total();
        const int32_t(&limbs)[LS_LIMBS] = weights.limbs;
        if (has_scores()) {
            atomicAdd(&shared.records[row()].weight[t],
                      t < 2 ? (t ? limbs[1] : limbs[0]) : (t == 2 ? limbs[2] : limbs[3]));
            if (OWNS_ROWS && t == 0) {
                *reinterpret_cast<int2 *>(&shared.records[row()].weight_top) = weights.tops;
            }
        }
    }
};

#endif
