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

/* Where this lane's unit of chunk 0 goes. */
template <bool WIDE> DEVICE int64_t place_of(const ls_matmul_args &args, int token) {
    const int span = lane_index() / 8;
    const int64_t j = lane_index() % 8;
    return WIDE ? (j / 2 * args.padded_tokens + token) * PANEL_ROW + ((j * 4 + span) ^ token) % 8 * UNIT
                : ((j * args.padded_tokens + token) * 4 + span) * UNIT;
}

/* With at most 112 registers it fits wherever one block of the narrow kernel has ended. */
template <typename Kind, bool WIDE>
static __global__ void __maxnreg__(112)
    convert_kernel(ticket job, const __grid_constant__ ls_matmul_args args) {
    admit_next_kernel();
    prefetch_gain(args.activations);
    const int token = static_cast<int>(blockIdx.x);
    const float *x = reinterpret_cast<const float *>(ls_row(&args.activations.x, token));
    float *scale_out = reinterpret_cast<float *>(job.scratch + args.scales_at) + token;
    char *operands = job.scratch + place_of<WIDE>(args, token);
    const int64_t chunk_bytes = static_cast<int64_t>(args.padded_tokens) * LS_CHUNK * 2;
    const int padded_k = ls_matmul_chunks(args.k) * LS_CHUNK;
    const bool bf16 = ls_matmul_is_bf16(&args);
    rehearse_and_run(job, gridDim.x <= 64, [&](bool real) {
        row_reader<Kind> reader(args.activations, x, real && token < args.tokens ? args.k : 0);
        uint32_t largest = 0;
        reader.for_each_run(reader.length, [&](int, const float(&run)[LS_NORM_RUN]) {
#pragma unroll
            for (const float value : run) {
                largest = max(largest, ls_magnitude_bits(value));
            }
        });
        const ls_row_scale scale = ls_row_scale_for(largest_in_block(largest), bf16);
        store_if(real && threadIdx.x == 0, scale_out, scale.out);
        const int end = real ? padded_k : 0;
        reader.for_each_run(end, [&](int first, const float(&run)[LS_NORM_RUN]) {
            uint32_t word[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float low = run[i / 2 * 4 + i % 2] * scale.in;
                const float high = run[i / 2 * 4 + i % 2 + 2] * scale.in;
                word[i] = scale.in == 0.0F ? 0 : bf16 ? pack_bf16(low, high) : pack_f16(low, high);
            }
            if (WIDE) {
                transpose_spans(word, lane_index() / 8);
            }
            store_if(first < end, operands + first / LS_CHUNK * chunk_bytes,
                     uint4{word[0], word[1], word[2], word[3]});
        });
    });
}

int ls_cuda_matmul(const ls_matmul_args *args, const ls_launch *how) {
    const bool wide = ls_matmul_tile_is_wide(args->tile);
    const int code = with_row_kind(args->activations, true, [&](auto kind) {
        const grid_shape shape = {args->padded_tokens, ROW_THREADS};
        return wide ? launch<convert_kernel<decltype(kind), true>>(how, shape, *args)
                    : launch<convert_kernel<decltype(kind), false>>(how, shape, *args);
    });
    const ls_launch next = follow_up(how);
    return code ? code : wide ? launch_wide_matmul(*args, &next) : launch_narrow_matmul(*args, &next);
}
