/* matmul for a few rows of float weights and a few tokens, such as the gates of a delta net. The GEMV's tiles of 16 rows
 * would leave most SMs idle. The arithmetic is in kernels/numerics/matmul.h.
 * Split   a block for each row and a warp for each K block, with no tensor cores and no scratch. A lane has the elements
 *         that it has in dot.h, which an uneven block needs.
 * Bound   by latency for one token, and then by converting the activations, which every block does. */
#include "kernels/cuda/common/rows.cuh"
#include "kernels/cuda/gemm/few_rows.cuh"

constexpr int MOST_TOKENS = 16;
constexpr int MOST_K_BLOCKS = 32;
constexpr int OWN = LS_K_BLOCK / WARP; /* elements of a lane */

DEVICE int element_of(int i) {
    return threadIdx.x / WARP * LS_K_BLOCK + (i / LS_DOT_RUN * WARP + lane_index()) * LS_DOT_RUN + i % LS_DOT_RUN;
}

struct weight_block {
    float high[OWN], low[OWN]; /* in an uneven block, `high` has the floats */
    float unit;
    bool is_uneven;

    METHOD weight_block(int type, const char *row, int k) {
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const int at = min(element_of(i), k - 1);
            high[i] = type == LS_F16 ? ls_float_weight(LS_F16, row, at) : ls_float_weight(LS_BF16, row, at);
        }
        uint32_t sets[OWN / 2];
        uint32_t largest = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            high[i] = element_of(i) < k ? high[i] : 0.0F;
            sets[i / 2] = ls_larger_magnitude(i % 2 ? sets[i / 2] : 0, high[i]);
            largest = max(largest, sets[i / 2]);
        }
        const float top = ls_weights_top(largest_in_warp(largest));
        bool is_far = false;
#pragma unroll
        for (uint32_t set : sets) { /* a set of ls_set_of is one pair of every second lane in half a warp */
#pragma unroll
            for (int distance = 2; distance < WARP / 2; distance *= 2) {
                set = max(set, __shfl_xor_sync(ALL_LANES, set, distance));
            }
            is_far |= set && ls_is_far_below(ls_from_bits(set), top);
        }
        is_uneven = __any_sync(ALL_LANES, is_far);
        const float ratio = ls_float_ratio(top);
        unit = ls_reciprocal(ratio);
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const float rounded = ls_round_product(high[i], ratio);
            low[i] = ls_low_limb(high[i], ratio, rounded);
            high[i] = is_uneven ? high[i] : rounded;
        }
    }

    /* Returns the K block's value and the activations' scale. A lane's sums of integers are exact in f32. */
    METHOD float2 multiply(const float (&x)[OWN], float refining_peak) const {
        const uint32_t largest = largest_in_warp(largest_of_run(0, x));
        const bool finite = largest < LS_INFINITY_BITS;
        const int shift = ls_activation_shift(largest);
        float shifted[OWN];
        int32_t sum = 0;
        int32_t magnitudes = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            shifted[i] = finite ? x[i] * ls_pow2(shift) : 0.0F;
            sum += ls_product_to_int(shifted[i], 1.0F);
            magnitudes += ls_product_to_int(fabsf(shifted[i]), 1.0F);
        }
        const ls_activation_scale scale = ls_activation_scale_for(shift, sum_in_warp(sum), sum_in_warp(magnitudes));
        const float out = finite ? scale.out : ls_nan();
        float highs = 0.0F;
        if (is_uneven) {
#pragma unroll
            for (int i = 0; i < OWN; i++) {
                highs = fmaf(high[i], shifted[i] * scale.in, highs);
            }
            return {add_lanes<WARP>(highs), out};
        }
        float lows = 0.0F;
        float spare = 0.0F;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const float a = ls_activation(shifted[i], scale.in);
            spare += ls_spare_levels(shifted[i], a);
            highs = fmaf(high[i], a, highs);
            lows = fmaf(high[i], ls_low_limb(shifted[i], scale.in, a), fmaf(low[i], a, lows));
        }
        const int32_t high_sum = sum_in_warp(__float2int_rn(highs));
        const int32_t low_sum = sum_in_warp(__float2int_rn(lows));
        const bool refined =
            sum_in_warp(__float2int_rn(spare)) < 0 || ls_reaches_peak(largest, shift, scale.in, refining_peak);
        return {
            ls_block_value(static_cast<float>(high_sum + ls_round_low_sum(refined ? low_sum : 0)), unit, 0.0F, 0.0F),
            out};
    }
};

static __global__ void __launch_bounds__(MOST_K_BLOCKS *WARP)
    few_rows_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args) {
    __shared__ float2 values[MOST_K_BLOCKS][MOST_TOKENS];
    pdl_trigger();
    const ls_matmul_part *part = args.parts;
    int row = static_cast<int>(blockIdx.x);
    for (; row >= part->rows; part++) {
        row -= part->rows;
    }
    const weight_block weights(part->type, part->weights + row * part->row_bytes, args.k);
    const int own = static_cast<int>(threadIdx.x); /* the token whose K blocks the thread adds */
    warm_icache_and_run(ctx, true, [&](bool real) {
        const int tokens = real ? args.tokens : 0;
        const auto load = [&](int token, float(&x)[OWN]) {
            const float *from =
                reinterpret_cast<const float *>(args.activations.x.data + token * args.activations.x.nb[1]);
#pragma unroll
            for (int i = 0; i < OWN; i += LS_DOT_RUN) {
                uint4 run = {};
                load_if(token < tokens && element_of(i) < args.k, from + element_of(i), run);
                memcpy(x + i, &run, sizeof run);
            }
        };
        float x[2][OWN];
        load(0, x[0]);
        const float addend =
            load_if(own < tokens && part->addend, part->addend + own * part->addend_stride + row, -0.0F);
#pragma unroll 1
        for (int token = 0; token < max(tokens, 1); token++) {
            load(token + 1, x[1]);
            values[threadIdx.x / WARP][token] = weights.multiply(x[0], args.refining_peak);
            memcpy(x[0], x[1], sizeof x[0]);
        }
        __syncthreads();
        const int k_blocks = own < WARP ? static_cast<int>(blockDim.x / WARP) : 0;
        float total = 0.0F;
#pragma unroll 1
        for (int first = 0; first < k_blocks; first += LS_SLICE_BLOCKS) {
            float slice = 0.0F;
#pragma unroll
            for (int i = first; i < first + LS_SLICE_BLOCKS; i++) {
                const float2 value = values[i][own % MOST_TOKENS];
                slice = i < k_blocks ? fmaf(value.x, value.y, slice) : slice;
            }
            total += slice;
        }
        store_if(own < tokens, part->dst + own * part->rows + row, ls_matmul_plain(total, 1.0F, addend));
    });
}

static int rows_of(const ls_matmul_args &args) {
    int rows = 0;
    for (int part = 0; part < args.part_count; part++) {
        rows += args.parts[part].rows;
    }
    return rows;
}

/* Blocks write while others still read, so no result may lie over the activations. */
bool has_few_rows(const ls_matmul_args &args, const ls_launch_config *how) {
    const ls_view &x = args.activations.x;
    bool fits = args.dispatch == LS_DENSE && args.gate == LS_IDENTITY && !args.activations.normalise &&
                args.weights_prefetchable && args.tokens <= MOST_TOKENS && args.tokens == x.ne[1] && is_in_runs(x) &&
                args.k <= MOST_K_BLOCKS * LS_K_BLOCK && args.k > LS_SLICE_BLOCKS * LS_K_BLOCK / 2 &&
                rows_of(args) <= how->sm_count;
    const char *end = x.data + (x.ne[1] - 1) * x.nb[1] + args.k * sizeof(float);
    for (const ls_matmul_part *part = args.parts; part < args.parts + args.part_count; part++) {
        fits &= (part->type == LS_F16 || part->type == LS_BF16) &&
                (reinterpret_cast<const char *>(part->dst) >= end ||
                 reinterpret_cast<const char *>(part->dst + int64_t{part->rows} * args.tokens) <= x.data);
    }
    return fits;
}

int launch_few_rows(const ls_matmul_args &args, const ls_launch_config *how) {
    return launch<few_rows_kernel>(how, {rows_of(args), ls_matmul_k_blocks(args.k) * WARP}, args);
}
