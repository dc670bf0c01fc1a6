/* The uneven K blocks of float weights, which are rare. The MMAs give such a block the value 0, and its warp then sums
 * it in f32, one row at a time. */
#ifndef LS_CUDA_GEMM_UNEVEN_CUH
#define LS_CUDA_GEMM_UNEVEN_CUH

#include "kernels/cuda/common/lanes.cuh"
#include "kernels/cuda/gemm/warp_tile.cuh"

/* Where a K block of a warp tile meets a run of slots. */
struct uneven_place {
    int k_block, first_slot, count;
    bool is_scaled; /* whether the sums take the activations' scales */
};

/* The rows of a warp tile whose K block is uneven. For block formats it does nothing. */
template <int TYPE> struct uneven_rows {
    static constexpr int RUNS = LS_K_BLOCK / (WARP * LS_DOT_RUN);

    uint32_t bits = 0; /* bit 4 * row + half */

    uneven_rows() = default;

    /* The dequantizers must have given their first quarter. */
    template <typename Dequantizer> METHOD uneven_rows(const Dequantizer (&halves)[2]) {
        if constexpr (ls_rule_of(TYPE) == LS_FLOAT_RULE) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint32_t pairs = halves[half].uneven | halves[half].uneven >> 1;
                bits |= ((pairs | pairs >> 2) & 0x11111111) << half;
            }
        }
    }

    using lane_weights = float[RUNS * LS_DOT_RUN];

    static METHOD void load_weights(const char *k_block, int count, lane_weights &weights) {
#pragma unroll
        for (int i = 0; i < RUNS * LS_DOT_RUN; i++) {
            const int k = (i / LS_DOT_RUN * WARP + lane_index()) * LS_DOT_RUN + i % LS_DOT_RUN;
            weights[i] = k < count ? ls_float_weight(TYPE, k_block, k) : 0.0F;
        }
    }

    static METHOD float lane_sum(const lane_weights &weights, const char *unrounded) {
        float sum = 0.0F;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const float4 x = reinterpret_cast<const float4 *>(unrounded)[run * WARP + lane_index()];
            const float *w = weights + run * LS_DOT_RUN;
            sum = fmaf(w[3], x.w, fmaf(w[2], x.z, fmaf(w[1], x.y, fmaf(w[0], x.x, sum))));
        }
        return sum;
    }

    /* A row's values for the two tokens of a group that this lane's accumulators belong to. `token` gives the unrounded
     * activations of a token of the group. The loads for TOGETHER tokens come before their shuffles. */
    template <int TOGETHER, typename Locator>
    static METHOD void find_values(const lane_weights &weights, Locator token, float (&values)[2]) {
#pragma unroll 1
        for (int first = 0; first < GROUP_TOKENS; first += TOGETHER) {
            float sums[TOGETHER];
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) {
                sums[i] = lane_sum(weights, token(first + i));
            }
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) {
                const float value = add_lanes<WARP>(sums[i]);
                values[i % 2] = (first + i) / 2 == lane_index() % ROW_LANES ? value : values[i % 2];
            }
        }
    }

    /* Adds the values to `sums`, which lie as the accumulators of the MMAs do. `k_block_of(half)` gives the address of
     * the K block of this lane's row, in shared or global memory. A whole warp calls it. */
    template <int ACC, typename Locator>
    METHOD void add_to(const ls_matmul_args &args, const kernel_context &ctx, uneven_place place, Locator k_block_of,
                       float *sums) const {
        constexpr int TOGETHER = ACC > 8 ? GROUP_TOKENS : 2; /* the GEMV has no registers for more */
        if constexpr (ls_rule_of(TYPE) == LS_FLOAT_RULE) {
#pragma unroll 1
            for (uint32_t left = place.count ? bits : 0; __builtin_expect(left != 0, 0); left &= left - 1) {
                const int bit = __ffs(static_cast<int>(left)) - 1;
                const auto own = reinterpret_cast<uint64_t>(bit % 2 ? k_block_of(1) : k_block_of(0));
                lane_weights weights;
                load_weights(reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, own, bit)),
                             args.k - place.k_block * LS_K_BLOCK, weights);
#pragma unroll 1
                for (int group = 0; group * GROUP_TOKENS < place.count; group++) {
                    const auto slot = [&](int i) {
                        return place.first_slot + min(group * GROUP_TOKENS + i, place.count - 1);
                    };
                    const auto token = [&](int i) { return ctx.scratch + unrounded_at(args, place.k_block, slot(i)); };
                    float scales[2];
#pragma unroll
                    for (int n = 0; n < 2; n++) {
                        const int64_t at =
                            header_layout{args}.scale_at(place.k_block, slot(lane_index() % ROW_LANES * 2 + n));
                        scales[n] = place.is_scaled ? *reinterpret_cast<const float *>(ctx.scratch + at) : 1.0F;
                    }
                    float values[2] = {};
                    find_values<TOGETHER>(weights, token, values);
                    const int pair = lane_index() / ROW_LANES == bit / ROW_LANES ? group * 2 + bit % 2 : -1;
#pragma unroll
                    for (int i = 0; i < ACC; i++) {
                        sums[i] = i / 2 == pair ? fmaf(values[i % 2], fabsf(scales[i % 2]), sums[i]) : sums[i];
                    }
                }
            }
        }
    }
};

#endif
