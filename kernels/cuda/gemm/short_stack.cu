/* matmul for a stack of small matrices with short rows and a few tokens, as around latent attention. The GEMV would take
 * up to three kernels, and leave most of its warps without a K block. The arithmetic is in kernels/numerics/matmul.h.
 * Split   a thread has 32 weights of a row, which it rounds before pdl_wait if it may. A block converts up to 8 tokens of
 *         its matrix for itself, and multiplies in f32, where a thread's sums of integers are exact.
 * Bound   by latency. */
#include "kernels/cuda/gemm/short_stack.cuh"

#include "kernels/cuda/gemm/convert.cuh"

constexpr int THREADS = 256;
constexpr int BLOCK_TOKENS = 8;
constexpr int MOST_K_BLOCKS = 2;
constexpr int MOST_BLOCKS = 4; /* for each SM; with more, the tensor cores are faster */
constexpr int GROUPS = LS_K_BLOCK / LS_GROUP;

/* Those that llama.cpp's usual mixes give such matrices. */
#define STACK_TYPES(X) X(Q4_0) X(Q5_0) X(Q5_1) X(Q8_0) X(IQ4_NL) X(Q4_K) X(Q5_K) X(Q6_K)

/* 32 activations of a token. The size spreads a row's groups over the banks. */
struct alignas(16) converted_group {
    float high[LS_GROUP], low[LS_GROUP];
    int32_t sum, refined;
    float scale, unused;
};

struct stack_layout {
    int lane_bits; /* the logarithm of a row's threads */
    int row_blocks, token_blocks;
};

struct weight_group {
    float weights[LS_GROUP];
    float unit, minimum_unit;
    int minimum;
    int lanes; /* the threads of one K block of a row */

    METHOD weight_group(const ls_matmul_args &args, const char *row, int number, int row_lanes) : lanes(row_lanes) {
#define ROUND(type)                                                                                                    \
    case LS_##type: round<LS_##type>(args, row, number); break;
        switch (args.parts[0].type) {
            STACK_TYPES(ROUND)
        default: __builtin_unreachable();
        }
    }

    /* A group past the end of the row is zeros. */
    template <int TYPE> METHOD void round(const ls_matmul_args &args, const char *row, int number) {
        const auto largest = [&](uint32_t bits) {
            return combine_lanes<GROUPS>(bits, lanes, [](uint32_t a, uint32_t b) { return max(a, b); });
        };
        ls_group group = {};
        if (number * LS_GROUP < args.k) {
            ls_unpack_inline(TYPE, args.codebooks, row, number, &group);
        }
        ls_extent extent = ls_extend(TYPE, {}, &group);
        extent = {largest(extent.largest), {largest(extent.reach.above), largest(extent.reach.below)}};
        const float top = ls_top_of_groups(TYPE, extent, &group);
        int16_t rounded[LS_GROUP];
        ls_round_group(TYPE, &group, top, rounded);
#pragma unroll
        for (int i = 0; i < LS_GROUP; i++) {
            weights[i] = number * LS_GROUP < args.k ? rounded[i] : 0.0F;
        }
        unit = ls_unit_of_groups(TYPE, top);
        minimum = ls_has_minimums(TYPE) ? group.minimum : 0;
        minimum_unit = ls_has_minimums(TYPE) ? ls_minimum_unit_of(&group) : 0.0F;
    }

    METHOD int32_t add(int32_t mine) const {
        return combine_lanes<GROUPS>(mine, lanes, [](int32_t a, int32_t b) { return a + b; });
    }

    METHOD int32_t sum_with(const float (&limbs)[LS_GROUP]) const {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < LS_GROUP; i++) {
            sums[i % 4] = fmaf(weights[i], limbs[i], sums[i % 4]);
        }
        return add(__float2int_rn((sums[0] + sums[1]) + (sums[2] + sums[3])));
    }

    /* The value of the thread's K block, but for the activations' scale. */
    METHOD float multiply(const converted_group &x) const {
        const int32_t minimums = add(minimum * x.sum);
        int32_t sum = sum_with(x.high);
        if (__any_sync(ALL_LANES, x.refined)) {
            sum += ls_round_low_sum(sum_with(x.low));
        }
        return ls_block_value(static_cast<float>(sum), unit, static_cast<float>(minimums), minimum_unit);
    }
};

/* A whole warp calls it. */
DEVICE void convert_groups(const run_of_floats &x, float refining_peak, converted_group *groups) {
    const rounded_k_block block(x, refining_peak);
    converted_group &group = groups[lane_index() * LS_NORM_RUN / LS_GROUP];
    const int first = lane_index() * LS_NORM_RUN % LS_GROUP;
    run_of_floats low;
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i++) {
        low[i] = block.refined ? ls_low_limb(block.shifted[i], block.scale.in, block.high[i]) : 0.0F;
    }
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i += 4) {
        const float *high = block.high + i;
        reinterpret_cast<float4 &>(group.high[first + i]) = {high[0], high[1], high[2], high[3]};
        reinterpret_cast<float4 &>(group.low[first + i]) = {low[i], low[i + 1], low[i + 2], low[i + 3]};
    }
    const int32_t sum = ls_group_sum(sum_of_group(block.high), sum_of_group(low));
    if (first == 0) {
        group.sum = sum;
        group.refined = block.refined;
        group.scale = block.scale_or_nan();
    }
}

static __global__ void __launch_bounds__(THREADS, 2)
    short_stack_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args, stack_layout layout) {
    __shared__ converted_group converted[BLOCK_TOKENS][MOST_K_BLOCKS * GROUPS];
    pdl_trigger();
    const ls_matmul_part &part = args.parts[0];
    const ls_view &x = args.activations.x;
    const int row = static_cast<int>(blockIdx.x % layout.row_blocks * THREADS + threadIdx.x) >> layout.lane_bits;
    const int first = static_cast<int>(blockIdx.x) / layout.row_blocks % layout.token_blocks * BLOCK_TOKENS;
    const int64_t matrix = static_cast<int>(blockIdx.x) / layout.row_blocks / layout.token_blocks;
    const int group = static_cast<int>(threadIdx.x) & ((1 << layout.lane_bits) - 1);
    const int k_bits = args.k > LS_K_BLOCK; /* the logarithm of the K blocks */
    const char *from = ls_row_at(&x, first, matrix, 0);
    float *dst = part.dst + (matrix * x.ne[1] + first) * part.rows + row;
    if (!args.weights_prefetchable) {
        pdl_wait(ctx);
    }
    const weight_group weights(args, part.weights + (matrix * part.rows + min(row, part.rows - 1)) * part.row_bytes,
                               group, 1 << layout.lane_bits);
    pdl_wait(ctx);
    const int tokens = min(static_cast<int>(x.ne[1]) - first, BLOCK_TOKENS);
#pragma unroll 1
    for (int item = warp_index(); item < tokens << k_bits; item += THREADS / WARP) {
        const int k_block = item & k_bits;
        run_of_floats run;
        load_run<true>(reinterpret_cast<const float *>(from + (item >> k_bits) * x.nb[1]),
                       k_block * LS_K_BLOCK + lane_index() * LS_NORM_RUN, args.k, 0.0F, run);
        convert_groups(run, args.refining_peak, converted[item >> k_bits] + k_block * GROUPS);
    }
    __syncthreads();
#pragma unroll 1
    for (int token = 0; token < tokens; token++) {
        const converted_group *groups = converted[token];
        const float value = weights.multiply(groups[group]);
        const float second = __shfl_down_sync(ALL_LANES, value, GROUPS);
        float slice = fmaf(value, groups[0].scale, 0.0F);
        slice = k_bits ? fmaf(second, groups[GROUPS].scale, slice) : slice;
        store_if(group == 0 && row < part.rows, dst + token * part.rows, ls_matmul_plain(0.0F + slice, 1.0F, -0.0F));
    }
}

static bool has_stack_type(int type) {
#define OR_IS(name) || type == LS_##name
    return false STACK_TYPES(OR_IS);
}

static stack_layout layout_of(const ls_matmul_args &args) {
    const int lane_bits = lane_bits_for(args.k / (LS_GROUP / LS_NORM_RUN));
    return {lane_bits, static_cast<int>(ls_ceil_div(int64_t{args.parts[0].rows} << lane_bits, THREADS)),
            static_cast<int>(ls_ceil_div(args.activations.x.ne[1], BLOCK_TOKENS))};
}

static int64_t blocks_of(const ls_matmul_args &args, const stack_layout &layout) {
    return args.experts.stacks[0] * layout.row_blocks * layout.token_blocks;
}

/* Blocks write while others still read, so the result may not lie over the activations. */
bool is_short_stack(const ls_matmul_args &args, const ls_launch_config *how) {
    const ls_view &x = args.activations.x;
    const ls_matmul_part &part = args.parts[0];
    const bool is_stack = args.dispatch != LS_DENSE && !args.experts.ids && x.ne[2] == args.experts.stacks[0] &&
                          x.ne[3] == 1 && args.part_count == 1 && !part.addend && !args.gelu;
    return is_stack && args.k <= MOST_K_BLOCKS * LS_K_BLOCK && has_stack_type(part.type) && is_in_runs(x) &&
           blocks_of(args, layout_of(args)) <= MOST_BLOCKS * how->sm_count && !overwrites_activations(args, part);
}

int launch_short_stack(const ls_matmul_args &args, const ls_launch_config *how) {
    const stack_layout layout = layout_of(args);
    return launch<short_stack_kernel>(how, {blocks_of(args, layout), THREADS}, args, layout);
}
