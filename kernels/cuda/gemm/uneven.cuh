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

    static METHOD float value_of(const float (&weights)[RUNS * LS_DOT_RUN], const float4 *unrounded) {
        float sum = 0.0F;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const float4 x = unrounded[run * WARP + lane_index()];
            const float *w = weights + run * LS_DOT_RUN;
            sum = fmaf(w[3], x.w, fmaf(w[2], x.z, fmaf(w[1], x.y, fmaf(w[0], x.x, sum))));
        }
        return add_lanes<WARP>(sum);
    }

    /* Adds the values to `sums`, which lie as the accumulators of the MMAs do. `k_block_of(half)` gives the address of
     * the K block of this lane's row, in shared or global memory. A whole warp calls it. */
    template <int ACC, typename Locator>
    METHOD void add_to(const ls_matmul_args &args, const kernel_context &ctx, uneven_place place, Locator k_block_of,
                       float *sums) const {
        constexpr int UNROLLED = ACC > 8 ? ROW_LANES : 1; /* the GEMV has no registers for more loads */
        if constexpr (ls_rule_of(TYPE) == LS_FLOAT_RULE) {
#pragma unroll 1
            for (uint32_t left = place.count ? bits : 0; __builtin_expect(left != 0, 0); left &= left - 1) {
                const int bit = __ffs(static_cast<int>(left)) - 1;
                const auto *bytes = reinterpret_cast<const char *>(
                    __shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(bit % 2 ? k_block_of(1) : k_block_of(0)), bit));
                float weights[RUNS * LS_DOT_RUN];
#pragma unroll
                for (int i = 0; i < RUNS * LS_DOT_RUN; i++) {
                    const int k = (i / LS_DOT_RUN * WARP + lane_index()) * LS_DOT_RUN + i % LS_DOT_RUN;
                    weights[i] = place.k_block * LS_K_BLOCK + k < args.k ? ls_float_weight(TYPE, bytes, k) : 0.0F;
                }
#pragma unroll 1
                for (int group = 0; group * GROUP_TOKENS < place.count; group++) {
                    const auto slot_of = [&](int lane, int n) {
                        return place.first_slot + min(group * GROUP_TOKENS + lane * 2 + n, place.count - 1);
                    };
                    float values[2] = {};
#pragma unroll UNROLLED
                    for (int lane = 0; lane < ROW_LANES; lane++) {
#pragma unroll
                        for (int n = 0; n < 2; n++) {
                            const char *x = ctx.scratch + unrounded_at(args, place.k_block, slot_of(lane, n));
                            const float value = value_of(weights, reinterpret_cast<const float4 *>(x));
                            values[n] = lane == lane_index() % ROW_LANES ? value : values[n];
                        }
                    }
#pragma unroll
                    for (int n = 0; n < 2; n++) {
                        const int64_t at = header_layout{args}.scale_at(place.k_block, slot_of(lane_index() % ROW_LANES, n));
                        const float scale = place.is_scaled ? fabsf(*reinterpret_cast<const float *>(ctx.scratch + at)) : 1.0F;
                        const int pair = lane_index() / ROW_LANES == bit / ROW_LANES ? group * 2 + bit % 2 : -1;
#pragma unroll
                        for (int i = n; i < ACC; i += 2) {
                            sums[i] = i / 2 == pair ? fmaf(values[n], scale, sums[i]) : sums[i];
                        }
                    }
                }
            }
        }
    }
};

#endif
