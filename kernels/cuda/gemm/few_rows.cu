/* matmul for a few rows of float weights and a few tokens, such as the gates of a delta net. The GEMV's tiles of 16 rows
 * would leave most SMs idle. The arithmetic is in kernels/numerics/matmul.h.
 * Split   a block takes some rows for one token, with a warp for each K block, no tensor cores and no scratch. A lane
 *         has the elements that it has in dot.h, which an uneven block needs.
 * Bound   by latency for one token, and then by rounding the weights, which is done again for each token. */
#include "kernels/cuda/gemm/few_rows.cuh"

#include "kernels/cuda/common/widen.cuh"
#include "kernels/cuda/gemm/convert.cuh"

constexpr int MOST_TOKENS = 16;
constexpr int MOST_K_BLOCKS = 32;
constexpr int MOST_BLOCK_ROWS = 2 * MOST_TOKENS;
constexpr int OWN = LS_K_BLOCK / WARP; /* elements of a lane */
constexpr int RUNS = OWN / LS_DOT_RUN;

DEVICE int first_of_run(int run) {
    return threadIdx.x / WARP * LS_K_BLOCK + (run * WARP + lane_index()) * LS_DOT_RUN;
}

/* A lane's weights of a row, as they are stored. Those from `length` on are zeros. */
struct stored_weights {
    uint2 runs[RUNS] = {};

    METHOD stored_weights(const char *row, int length) {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            if (first_of_run(run) < length) {
                runs[run] = *reinterpret_cast<const uint2 *>(row + first_of_run(run) * sizeof(uint16_t));
            }
        }
    }

    METHOD void widen(int type, run_of_floats &weights) const {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const float4 four = widen_run(type == LS_F16 ? LS_F16 : LS_BF16, {runs[run].x, runs[run].y, 0, 0});
            memcpy(weights + run * LS_DOT_RUN, &four, sizeof four);
        }
    }
};

/* A set of ls_set_of is one pair of every second lane in half a warp. It is far below the top if all its pairs are. */
DEVICE bool is_uneven(const uint32_t (&pairs)[OWN / 2], float top) {
    const unsigned set = 0x5555U << (lane_index() & 17);
    bool is_far = false;
#pragma unroll
    for (const uint32_t pair : pairs) {
        is_far |= !(__ballot_sync(ALL_LANES, !ls_is_far_below(ls_from_bits(pair), top)) & set) && pair;
    }
    return __any_sync(ALL_LANES, is_far);
}

struct activation_block : rounded_k_block {
    using rounded_k_block::rounded_k_block;

    /* Hidden, so that what only the rare branches need is not held in registers. */
    METHOD float hidden_scale() const {
        return ls_from_bits(opaque(ls_bits(scale.in)));
    }

    /* The K block's value, but for the activations' scale. A lane's sums of integers are exact in f32. */
    METHOD float multiply(const run_of_floats &weights) const {
        uint32_t pairs[OWN / 2];
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            pairs[i / 2] = ls_larger_magnitude(i % 2 ? pairs[i / 2] : 0, weights[i]);
        }
        const float top = ls_weights_top(largest_in_warp(max(max(pairs[0], pairs[1]), max(pairs[2], pairs[3]))));
        const float ratio = ls_float_ratio(top);
        float sum = 0.0F;
        if (__builtin_expect(is_uneven(pairs, top), 0)) {
            const float in = hidden_scale();
#pragma unroll
            for (int i = 0; i < OWN; i++) {
                sum = fmaf(weights[i], shifted[i] * in, sum);
            }
            return add_lanes<WARP>(sum);
        }
        run_of_floats rounded;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            rounded[i] = ls_round_product(weights[i], ratio);
            sum = fmaf(rounded[i], high[i], sum);
        }
        int32_t total = sum_in_warp(__float2int_rn(sum));
        if (refined) {
            const float in = hidden_scale();
            float lows = 0.0F;
#pragma unroll
            for (int i = 0; i < OWN; i++) {
                lows = fmaf(ls_low_limb(weights[i], ratio, rounded[i]), high[i], lows);
                lows = fmaf(rounded[i], ls_low_limb(shifted[i], in, high[i]), lows);
            }
            total += ls_round_low_sum(sum_in_warp(__float2int_rn(lows)));
        }
        return ls_block_value(static_cast<float>(total), ls_reciprocal(ratio), 0.0F, 0.0F);
    }
};

/* Adds one row's K blocks in the order of their slices. */
DEVICE float add_k_blocks(const float (&values)[MOST_K_BLOCKS + 1], const float (&scales)[MOST_K_BLOCKS]) {
    const int k_blocks = static_cast<int>(blockDim.x / WARP);
    float total = 0.0F;
#pragma unroll 1
    for (int first = 0; first < k_blocks; first += LS_SLICE_BLOCKS) {
        float slice = 0.0F;
#pragma unroll
        for (int i = first; i < first + LS_SLICE_BLOCKS; i++) {
            slice = i < k_blocks ? fmaf(values[i], scales[i], slice) : slice;
        }
        total += slice;
    }
    return total;
}

/* With 48 registers, the mixer that follows can start on the same SM. This kernel itself starts only as the GEMV before
 * it ends, too late to warm the icache. */
static __global__ void __maxnreg__(HAS_PDL ? 48 : 64)
    few_rows_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args, int block_rows) {
    __shared__ float values[MOST_BLOCK_ROWS][MOST_K_BLOCKS + 1];
    __shared__ float scales[MOST_K_BLOCKS];
    pdl_trigger();
    const int token = static_cast<int>(blockIdx.x) % args.tokens;
    const ls_matmul_part *part = args.parts;
    int first = static_cast<int>(blockIdx.x) / args.tokens * block_rows;
    for (; first >= part->rows; part++) {
        first -= (part->rows + block_rows - 1) / block_rows * block_rows;
    }
    const int rows = min(part->rows - first, block_rows);
    const char *weights = part->weights + first * part->row_bytes;
    const float *from = reinterpret_cast<const float *>(args.activations.x.data + token * args.activations.x.nb[1]);
    const int own = static_cast<int>(threadIdx.x); /* the row whose K blocks the thread adds */
#pragma unroll 1
    for (int at = own * L2_FETCH; at < rows * part->row_bytes; at += static_cast<int>(blockDim.x) * L2_FETCH) {
        prefetch_l2(weights + at);
    }
    pdl_wait(ctx);
    run_of_floats x;
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        uint4 four = {};
        load_if(first_of_run(run) < args.k, from + first_of_run(run), four);
        memcpy(x + run * LS_DOT_RUN, &four, sizeof four);
    }
    stored_weights ahead(weights, args.k);
    const float addend =
        load_if(own < rows && part->addend, part->addend + token * part->addend_stride + first + own, -0.0F);
    const activation_block block(x, args.refining_peak);
    store_shared_if(lane_index() == 0, shared_address(scales + own / WARP), block.scale_or_nan());
#pragma unroll 1
    for (int row = 0; row < rows; row++) {
        ahead.widen(part->type, x);
        ahead = stored_weights(weights + (row + 1) * part->row_bytes, row + 1 < rows ? args.k : 0);
        store_shared_if(lane_index() == 0, shared_address(values[row] + own / WARP), block.multiply(x));
    }
    __syncthreads();
    if (own < rows) {
        part->dst[token * part->rows + first + own] = ls_matmul_plain(add_k_blocks(values[own], scales), 1.0F, addend);
    }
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
    bool fits = args.dispatch == LS_DENSE && args.gate == LS_IDENTITY && !args.activations.normalise && !args.gelu &&
                !ls_has_prologue(&args) && args.tokens <= MOST_TOKENS && args.tokens == x.ne[1] && is_in_runs(x) &&
                args.k <= MOST_K_BLOCKS * LS_K_BLOCK && args.k > LS_SLICE_BLOCKS * LS_K_BLOCK / 2 &&
                rows_of(args) <= how->sm_count;
    for (const ls_matmul_part *part = args.parts; part < args.parts + args.part_count; part++) {
        fits &= (part->type == LS_F16 || part->type == LS_BF16) && !overwrites_activations(args, *part);
    }
    return fits;
}

int launch_few_rows(const ls_matmul_args &args, const ls_launch_config *how) {
    const int block_rows = static_cast<int>(ls_ceil_div(rows_of(args), ls_max(how->sm_count / args.tokens, 1)));
    int64_t blocks = 0;
    for (int part = 0; part < args.part_count; part++) {
        blocks += ls_ceil_div(args.parts[part].rows, block_rows) * args.tokens;
    }
    return launch<few_rows_kernel>(how, {blocks, ls_matmul_k_blocks(args.k) * WARP}, args, block_rows);
}
