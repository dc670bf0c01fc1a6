/* matmul's conversion: activations to tensor-core operands in scratch, with their scales.
 * Split   one block for each place. A warp's runs are one chunk. With spans, lane 8 * span + j holds its part of
 *         steps 2j and 2j + 1. Without, lane l holds half of step l / 2.
 * Gives   for mma.sync, units that a thread loads as they are;
 *         for wgmma, a panel of all tokens for each quarter of a chunk. A place without a column is zeros. */
#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/common/rows.cuh"
#include "kernels/cuda/gemm/matmul.cuh"

static_assert(WARP * LS_NORM_RUN == LS_CHUNK, "a warp's runs are one chunk");

DEVICE uint32_t largest_in_block(uint32_t mine) {
    __shared__ uint32_t of_warps[ROW_WARPS];
    const uint32_t of_warp = largest_in_warp(mine);
    if (lane_index() == 0) {
        of_warps[threadIdx.x / WARP] = of_warp;
    }
    __syncthreads();
    return largest_in_warp(of_warps[threadIdx.x % ROW_WARPS]);
}

/* Among four lanes that lie APART: afterwards word i of lane n is what was word n of lane i. */
template <int APART> DEVICE void transpose_words(uint32_t (&word)[4]) {
    const int n = lane_index() / APART;
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
#pragma unroll
        for (int low = 0; low < 4; low++) {
            if (!(low & bit)) {
                const uint32_t got = __shfl_xor_sync(ALL_LANES, n & bit ? word[low] : word[low + bit], bit * APART);
                word[low] = n & bit ? got : word[low];
                word[low + bit] = n & bit ? word[low + bit] : got;
            }
        }
    }
}

/* Where this lane's unit of chunk 0 goes. */
template <bool WIDE, bool SPANS> DEVICE int64_t place_of(const ls_matmul_args &args, int token) {
    const int thread = SPANS ? lane_index() / 8 : lane_index() % 4;
    const int64_t j = SPANS ? lane_index() % 8 : lane_index() / 4;
    return WIDE ? (j / 2 * args.padded_tokens + token) * PANEL_ROW + ((j * 4 + thread) ^ token) % 8 * UNIT
                : operands_at(args, 0, token) + pair_at(token, static_cast<int>(j), thread);
}

/* An id out of range fails the graph. */
DEVICE ls_id_kind check_id(const ls_matmul_args &args, const ticket &job, int expert) {
    const ls_id_kind kind = ls_kind_of_id(&args.experts, expert);
    if (kind == LS_ID_OUT_OF_RANGE) {
        job.trace->bad_index = job.tag;
    }
    return kind;
}

DEVICE uint32_t largest_of_run(uint32_t largest, const float (&run)[LS_NORM_RUN]) {
#pragma unroll
    for (const float value : run) {
        largest = max(largest, ls_magnitude_bits(value));
    }
    return largest;
}

/* By a warp, whose runs are a chunk. */
template <bool WIDE, bool SPANS> DEVICE uint4 unit_of(const float (&run)[LS_NORM_RUN], ls_row_scale scale, bool bf16) {
    uint32_t word[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float low = run[SPANS ? i / 2 * 4 + i % 2 : 2 * i] * scale.in;
        const float high = run[SPANS ? i / 2 * 4 + i % 2 + 2 : 2 * i + 1] * scale.in;
        word[i] = scale.in == 0.0F ? 0 : bf16 ? pack_bf16(low, high) : pack_f16(low, high);
    }
    if (WIDE == SPANS) {
        transpose_words<SPANS ? 8 : 1>(word);
    }
    return {word[0], word[1], word[2], word[3]};
}

DEVICE int route_of(const ls_matmul_args &args, const ticket &job, int place) {
    return reinterpret_cast<const int32_t *>(job.scratch + args.routes_at)[place];
}

/* With at most 112 registers it fits wherever one block of the narrow kernel has ended. */
template <typename Kind, bool WIDE, bool SPANS>
static __global__ void __maxnreg__(112) convert_kernel(ticket job, const __grid_constant__ ls_matmul_args args) {
    admit_next_kernel();
    prefetch_gain(args.activations);
    const int token = static_cast<int>(blockIdx.x);
    routed_column column = {reinterpret_cast<const float *>(ls_row(&args.activations.x, token)), nullptr, 0};
    if (args.dispatch == LS_UNSORTED && token < args.tokens) {
        column = locate_column(args, token);
    }
    float *scale_out = reinterpret_cast<float *>(job.scratch + args.scales_at) + token;
    char *operands = job.scratch + place_of<WIDE, SPANS>(args, token);
    const int64_t chunk_bytes = static_cast<int64_t>(args.padded_tokens) * LS_CHUNK * 2;
    const int padded_k = ls_matmul_chunks(args.k) * LS_CHUNK;
    const bool bf16 = !SPANS && ls_matmul_is_bf16(&args);
    rehearse_and_run(job, gridDim.x <= 64, [&](bool real) {
        bool exists = real && token < args.tokens;
        if (real && args.dispatch == LS_SORTED) {
            const int number = route_of(args, job, token);
            exists = number >= 0;
            column = locate_column(args, max(number, 0));
        }
        const int expert = column.load_expert(exists);
        row_reader<Kind> reader(args.activations, column.x, exists ? args.k : 0);
        const ls_id_kind id_kind = check_id(args, job, expert);
        /* Unsorted, a column is its own cohort. */
        store_if(exists && threadIdx.x == 0 && args.dispatch == LS_UNSORTED,
                 reinterpret_cast<ls_cohort *>(job.scratch + args.cohorts_at) + token,
                 make_uint4(id_kind == LS_ID_EXPERT ? expert : 0, token, 1, 0));
        uint32_t largest = 0;
        reader.for_each_run(reader.length,
                            [&](int, const float(&run)[LS_NORM_RUN]) { largest = largest_of_run(largest, run); });
        const ls_row_scale scale = ls_column_scale_for(id_kind, largest_in_block(largest), bf16);
        store_if(real && threadIdx.x == 0, scale_out, scale.out);
        const int end = real ? padded_k : 0;
        reader.for_each_run(end, [&](int first, const float(&run)[LS_NORM_RUN]) {
            store_if(first < end, operands + first / LS_CHUNK * chunk_bytes, unit_of<WIDE, SPANS>(run, scale, bf16));
        });
    });
}

/* A sorted product for the wide kernel has thousands of places and no norm, so a warp takes each. It reads the row
 * twice, the second time from L1. */
template <bool SPANS>
static __global__ void __launch_bounds__(ROW_THREADS)
    convert_sorted_kernel(ticket job, const __grid_constant__ ls_matmul_args args) {
    constexpr int BATCH = 4;
    admit_next_kernel();
    const int place = static_cast<int>(blockIdx.x) * ROW_WARPS + warp_index();
    await_earlier_kernels(job);
    if (place >= args.padded_tokens) {
        return;
    }
    const int number = route_of(args, job, place);
    const routed_column column = locate_column(args, max(number, 0));
    const int expert = column.load_expert(number >= 0);
    const int chunks = ls_matmul_chunks(args.k);
    const auto for_each_run = [&](auto visit) {
#pragma unroll 1
        for (int first = 0; first < chunks; first += BATCH) {
            float runs[BATCH][LS_NORM_RUN];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                load_run<true>(column.x, (first + i) * LS_CHUNK + lane_index() * LS_NORM_RUN, number < 0 ? 0 : args.k,
                               0.0F, runs[i]);
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                visit(first + i, runs[i]);
            }
        }
    };
    uint32_t largest = 0;
    for_each_run([&](int, const float(&run)[LS_NORM_RUN]) { largest = largest_of_run(largest, run); });
    const bool bf16 = !SPANS && ls_matmul_is_bf16(&args);
    const ls_row_scale scale = ls_column_scale_for(check_id(args, job, expert), largest_in_warp(largest), bf16);
    store_if(lane_index() == 0, reinterpret_cast<float *>(job.scratch + args.scales_at) + place, scale.out);
    char *operands = job.scratch + place_of<true, SPANS>(args, place);
    for_each_run([&](int chunk, const float(&run)[LS_NORM_RUN]) {
        store_if(chunk < chunks, operands + operands_at(args, chunk, 0), unit_of<true, SPANS>(run, scale, bf16));
    });
}

template <bool SPANS> static int launch_conversion(const ls_matmul_args &args, const ls_launch *how) {
    if (args.dispatch == LS_SORTED && args.tile.kernel == LS_WIDE && is_in_runs(args.activations.x)) {
        return launch<convert_sorted_kernel<SPANS>>(how, {ls_ceil_div(args.padded_tokens, ROW_WARPS), ROW_THREADS},
                                                    args);
    }
    return with_row_kind(args.activations, true, [&](auto kind) {
        const grid_shape shape = {args.padded_tokens, ROW_THREADS};
        return args.tile.kernel == LS_WIDE ? launch<convert_kernel<decltype(kind), true, SPANS>>(how, shape, args)
                                           : launch<convert_kernel<decltype(kind), false, SPANS>>(how, shape, args);
    });
}

static int launch_sums(const ls_matmul_args &args, const ls_launch *how) {
    if (args.tile.kernel == LS_PORTABLE) {
        return launch_gemm_sm80(args, how);
    }
#define LAUNCH(family)                                                                                                 \
    case LS_FAMILY_##family:                                                                                           \
        return args.tile.kernel == LS_WIDE ? launch_gemm_sm90<LS_FAMILY_##family>(args, how)                           \
                                           : launch_gemv<LS_FAMILY_##family>(args, how);
    switch (ls_family_of(args.parts[0].type)) {
#ifdef LS_WITH_HOPPER
        LS_FAMILIES(LAUNCH)
#endif
    default: return cudaErrorInvalidValue;
    }
}

int ls_cuda_matmul(const ls_matmul_args *args, const ls_launch *how) {
    const ls_launch next = follow_up(how);
    const bool sorted = args->dispatch == LS_SORTED;
    int code = sorted ? launch_routing(*args, how) : 0;
    code = code ? code
                : (ls_matmul_has_spans(args) ? launch_conversion<true> : launch_conversion<false>)(*args, sorted ? &next
                                                                                                                 : how);
    code = code ? code : launch_sums(*args, &next);
    return code || args->splits == 1 ? code : launch_adding_pieces(*args, &next);
}
