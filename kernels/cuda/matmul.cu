/* matmul's first kernel: activations to tensor-core operands in scratch, with their scales.
 * Split   one block per token. A warp's runs are one chunk: lane 8 * span + j holds steps 2j and 2j + 1.
 * Gives   for the narrow kernel, [chunk][j][token][span] of 16 bytes, which a thread loads as they are;
 *         for the wide one, a panel of all tokens for each quarter of a chunk. */
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/slab.cuh"
#include "kernels/cuda/wgmma.cuh"

static_assert(WARP * LS_NORM_RUN == LS_CHUNK, "a warp's runs are one chunk");

DEVICE uint32_t largest_in_block(uint32_t mine) {
    __shared__ uint32_t of_warps[ROW_WARPS];
    const uint32_t of_warp = __reduce_max_sync(ALL_LANES, mine);
    if (lane_index() == 0) {
        of_warps[threadIdx.x / WARP] = of_warp;
    }
    __syncthreads();
    return __reduce_max_sync(ALL_LANES, of_warps[threadIdx.x % ROW_WARPS]);
}

/* Afterwards word i of the lane with span s is what was word s of the lane with span i. */
DEVICE void transpose_spans(uint32_t (&word)[4], int span) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
#pragma unroll
        for (int low = 0; low < 4; low++) {
            if (!(low & bit)) {
                const uint32_t got =
                    __shfl_xor_sync(ALL_LANES, span & bit ? word[low] : word[low + bit], bit * 8);
                word[low] = span & bit ? got : word[low];
                word[low + bit] = span & bit ? word[low + bit] : got;
            }
        }
    }
}

DEVICE void store_run(const ls_matmul_args &args, char *scratch, int token, int chunk, uint32_t (&word)[4]) {
    const int span = lane_index() / 8;
    const int j = lane_index() % 8;
    char *to = scratch + static_cast<int64_t>(chunk) * args.padded_tokens * (LS_CHUNK * 2);
    if (ls_matmul_tile_is_wide(args.tile)) {
        transpose_spans(word, span);
        to += (static_cast<int64_t>(j / 2) * args.padded_tokens + token) * PANEL_ROW +
              ((j * 4 + span) ^ token) % 8 * UNIT;
    } else {
        to += ((j * args.padded_tokens + token) * 4 + span) * UNIT;
    }
    *reinterpret_cast<uint4 *>(to) = {word[0], word[1], word[2], word[3]};
}

DEVICE uint32_t operand_pair(float low, float high, ls_row_scale scale, bool bf16) {
    if (bf16) {
        return ls_operand(low, scale, true) | static_cast<uint32_t>(ls_operand(high, scale, true)) << 16;
    }
    return scale.in == 0.0F ? 0 : pack_f16(low * scale.in, high * scale.in);
}

/* With at most 96 registers it fits wherever one block of the narrow kernel has ended. */
template <int RUNS>
static __global__ void __maxnreg__(96)
    convert_kernel(ticket job, const __grid_constant__ ls_matmul_args args) {
    admit_next_kernel();
    prefetch_gain(args.activations);
    await_earlier_kernels(job);
    const int token = static_cast<int>(blockIdx.x);
    const int chunks = ls_matmul_chunks(args.k);
    if (token >= args.tokens) {
        for (int chunk = warp_index(); chunk < chunks; chunk += ROW_WARPS) {
            uint32_t zeros[4] = {};
            store_run(args, job.scratch, token, chunk, zeros);
        }
        return;
    }
    row_reader<RUNS> reader(args.activations, token);
    uint32_t largest = 0;
    reader.for_each_run(args.k, [&](int, const float(&x)[LS_NORM_RUN]) {
#pragma unroll
        for (const float value : x) {
            largest = max(largest, ls_magnitude_bits(value));
        }
    });
    const bool bf16 = ls_matmul_is_bf16(&args);
    const ls_row_scale scale = ls_row_scale_for(largest_in_block(largest), bf16);
    if (threadIdx.x == 0) {
        reinterpret_cast<float *>(job.scratch + args.scales_at)[token] = scale.out;
    }
    reader.for_each_run(chunks * LS_CHUNK, [&](int first, const float(&x)[LS_NORM_RUN]) {
        uint32_t word[4] = {operand_pair(x[0], x[2], scale, bf16), operand_pair(x[1], x[3], scale, bf16),
                            operand_pair(x[4], x[6], scale, bf16), operand_pair(x[5], x[7], scale, bf16)};
        store_run(args, job.scratch, token, first / LS_CHUNK, word);
    });
}

int ls_cuda_matmul(const ls_matmul_args *args, const ls_launch *how) {
    const grid_shape shape = {args->padded_tokens, ROW_THREADS};
    const int code = is_short_row(args->k) ? launch<convert_kernel<SHORT_RUNS>>(how, shape, *args)
                                           : launch<convert_kernel<LONG_RUNS>>(how, shape, *args);
    const ls_launch next = follow_up(how);
    return code                                 ? code
           : ls_matmul_tile_is_wide(args->tile) ? launch_wide_matmul(*args, &next)
                                                : launch_narrow_matmul(*args, &next);
}
