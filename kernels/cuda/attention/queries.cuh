/* Converts query rows to the two limbs of their integers, in f16 smem tiles. Each 8 queries take 16 rows there, first
 * their high limbs and then their low ones. So the accumulators of an MMA give a thread both sums of one query. */
#ifndef LS_CUDA_ATTENTION_QUERIES_CUH
#define LS_CUDA_ATTENTION_QUERIES_CUH

#include "kernels/cuda/attention/cell.cuh"
#include "kernels/cuda/common/rows.cuh"

/* A part's sum, from the sums of the query's two limbs. */
DEVICE float join_query_limbs(float high, float low) {
    return fmaf(high, LS_QUERY_RADIX, low);
}

/* LANES neighbouring threads share a row, and take its vec16s in turn. They keep the first SIZE elements in
 * registers, and read the rest again in each pass. If they keep all, they may take the vec16s IN_PAIRS. The threads
 * before FIRST have a row past the last. */
template <int ROWS, int LANES, int SIZE = LS_HEAD_PART, bool IN_PAIRS = false, int FIRST = 0> struct query_converter {
    static constexpr int HELD = (SIZE / VEC16_ELEMENTS + LANES - 1) / LANES;
    using run = float[VEC16_ELEMENTS];

    const float *query;
    int size;
    bool is_aligned;
    float held[HELD][VEC16_ELEMENTS];

    static METHOD int row() {
        return static_cast<int>((threadIdx.x - FIRST) / LANES);
    }

    static METHOD int vec16_of(int turn) {
        const int lane = static_cast<int>(threadIdx.x % LANES);
        return IN_PAIRS ? (turn / 2 * LANES + lane) * 2 + turn % 2 : turn * LANES + lane;
    }

    /* Starts the first loads. */
    METHOD query_converter(const ls_view &queries, const float *own)
        : query_converter(own, static_cast<int>(queries.ne[0]), is_in_runs(queries)) {}

    METHOD query_converter(const float *own, int length, bool aligned) : query(own), size(length), is_aligned(aligned) {
        is_aligned ? load_held<true>() : load_held<false>();
    }

    template <bool ALIGNED> METHOD void load_held() {
#pragma unroll
        for (int turn = 0; turn < HELD; turn++) {
            load_run<ALIGNED>(query, vec16_of(turn) * VEC16_ELEMENTS, size, 0.0F, held[turn]);
        }
    }

    template <typename Visitor> METHOD void for_each(Visitor visit) const {
#pragma unroll
        for (int turn = 0; turn < HELD; turn++) {
            visit(vec16_of(turn), held[turn]);
        }
#pragma unroll 1
        for (int vec16 = vec16_of(HELD); !IN_PAIRS && __builtin_expect(vec16 < vec16s_of(size), 0); vec16 += LANES) {
            float x[VEC16_ELEMENTS];
            is_aligned ? load_run<true>(query, vec16 * VEC16_ELEMENTS, size, 0.0F, x)
                       : load_run<false>(query, vec16 * VEC16_ELEMENTS, size, 0.0F, x);
            visit(vec16, x);
        }
    }

    static METHOD uint32_t add_row(uint32_t mine) {
        if constexpr (LANES == WARP) {
            return static_cast<uint32_t>(sum_in_warp(static_cast<int32_t>(mine)));
        } else {
            return add_lanes<LANES>(mine);
        }
    }

    METHOD ls_query_scale scale(float score_scale) const {
        uint32_t largest = 0;
        for_each([&](int, const run &x) { largest = largest_of_run(largest, x); });
        const float prescale =
            ls_query_prescale(LANES == WARP ? largest_in_warp(largest) : largest_of_lanes<LANES>(largest));
        uint32_t squares = 0;
        for_each([&](int, const run &x) {
#pragma unroll
            for (const float element : x) {
                squares += ls_query_square(element, prescale);
            }
        });
        return ls_query_scale_for(prescale, add_row(squares), score_scale);
    }

    /* Calls visit(vec16, high limbs, low limbs), and returns the factor on the query's products. */
    template <typename Visitor> METHOD float split(float score_scale, Visitor visit) const {
        const ls_query_scale scale = this->scale(score_scale);
        for_each([&](int vec16, const run &x) {
            run high, low;
#pragma unroll
            for (int i = 0; i < VEC16_ELEMENTS; i++) {
                const float integer = ls_query_integer(x[i], scale.in);
                high[i] = ls_query_high_limb(integer);
                low[i] = fmaf(high[i], -LS_QUERY_RADIX, integer);
            }
            visit(vec16, pack_vec16(high), pack_vec16(low));
        });
        return scale.factor;
    }

    /* The same, and it stores the limbs. */
    METHOD float convert(char *smem_tiles, float score_scale) const {
        return split(score_scale, [&](int vec16, uint4 high, uint4 low) {
            if (vec16 < vec16s_of(size)) {
                char *to = smem_tiles + smem_tile_offset(2 * ROWS, row() / 8 * 16 + row() % 8, vec16);
                *reinterpret_cast<uint4 *>(to) = high;
                *reinterpret_cast<uint4 *>(to + 8 * SMEM_TILE_ROW) = low;
            }
        });
    }
};

#endif
