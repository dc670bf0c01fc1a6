/* The entry point of matmul on a GPU, and its conversion kernel, which scales the activations and writes them to
 * scratch as MMA operands.
 * Split   one block for each slot. A warp converts one K block at a time. For quantized weights, lane 8 * f + j holds
 *         K fragment f's part of MMAs 2j and 2j + 1. For 16-bit weights, lane l holds half of MMA l / 2.
 * Gives   for mma.sync, vec16s that a thread loads as they are;
 *         for wgmma, an smem tile of all tokens for each quarter of a K block. A slot without a column is zeros. */
#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/common/rows.cuh"
#include "kernels/cuda/gemm/matmul.cuh"

static_assert(WARP * LS_NORM_RUN == LS_K_BLOCK, "a warp's runs are one K block");

DEVICE uint32_t largest_in_block(uint32_t mine) {
    __shared__ uint32_t of_warps[ROW_WARPS];
    const uint32_t of_warp = largest_in_warp(mine);
    if (lane_index() == 0) {
        of_warps[threadIdx.x / WARP] = of_warp;
    }
    __syncthreads();
    return largest_in_warp(of_warps[threadIdx.x % ROW_WARPS]);
}

/* Transposes among four lanes that lie APART: afterwards word i of lane n is what was word n of lane i. */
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

/* The offset in scratch of this lane's vec16 of K block 0. */
template <bool WGMMA, bool FRAGMENTS> DEVICE int64_t operand_offset(const ls_matmul_args &args, int token) {
    const int thread = FRAGMENTS ? lane_index() / 8 : lane_index() % 4;
    const int64_t j = FRAGMENTS ? lane_index() % 8 : lane_index() / 4;
    return WGMMA ? (j / 2 * args.padded_tokens + token) * SMEM_TILE_ROW + ((j * 4 + thread) ^ token) % 8 * VEC16
                 : operands_at(args, 0, token) + pair_at(token, static_cast<int>(j), thread);
}

/* An id out of range fails the graph. */
DEVICE ls_id_kind check_id(const ls_matmul_args &args, const kernel_context &ctx, int expert) {
    const ls_id_kind kind = ls_kind_of_id(&args.experts, expert);
    if (kind == LS_ID_OUT_OF_RANGE) {
        ctx.trace->bad_index = ctx.tag;
    }
    return kind;
}

/* Converts this lane's run to a vec16 of operands. A whole warp calls it, and its runs are one K block. */
template <bool WGMMA, bool FRAGMENTS>
DEVICE uint4 vec16_of(const float (&run)[LS_NORM_RUN], ls_row_scale scale, bool bf16) {
    uint32_t word[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float low = run[FRAGMENTS ? i / 2 * 4 + i % 2 : 2 * i] * scale.in;
        const float high = run[FRAGMENTS ? i / 2 * 4 + i % 2 + 2 : 2 * i + 1] * scale.in;
        word[i] = scale.in == 0.0F ? 0 : bf16 ? pack_bf16(low, high) : pack_f16(low, high);
    }
    if (WGMMA == FRAGMENTS) {
        transpose_words<FRAGMENTS ? 8 : 1>(word);
    }
    return {word[0], word[1], word[2], word[3]};
}

DEVICE int sorted_id_at(const ls_matmul_args &args, const kernel_context &ctx, int slot) {
    return reinterpret_cast<const int32_t *>(ctx.scratch + args.sorted_ids_at)[slot];
}

/* With at most 112 registers, a block fits on any SM where one block of the GEMV has ended. */
template <typename Kind, bool WGMMA, bool FRAGMENTS>
static __global__ void __maxnreg__(112)
    convert_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args) {
    pdl_trigger();
    prefetch_gain(args.activations);
    const int token = static_cast<int>(blockIdx.x);
    routed_column column = {reinterpret_cast<const float *>(ls_row(&args.activations.x, token)), nullptr, 0};
    if (args.dispatch == LS_UNSORTED && token < args.tokens) {
        column = locate_column(args, token);
    }
    float *scale_out = reinterpret_cast<float *>(ctx.scratch + args.scales_at) + token;
    char *operands = ctx.scratch + operand_offset<WGMMA, FRAGMENTS>(args, token);
    const int64_t k_block_bytes = static_cast<int64_t>(args.padded_tokens) * LS_K_BLOCK * 2;
    const int padded_k = ls_matmul_k_blocks(args.k) * LS_K_BLOCK;
    const bool bf16 = !FRAGMENTS && ls_matmul_is_bf16(&args);
    warm_icache_and_run(ctx, gridDim.x <= 64, [&](bool real) {
        bool exists = real && token < args.tokens;
        if (real && args.dispatch == LS_SORTED) {
            const int number = sorted_id_at(args, ctx, token);
            exists = number >= 0;
            column = locate_column(args, max(number, 0));
        }
        const int expert = column.load_expert(exists);
        row_reader<Kind> reader(args.activations, column.x, exists ? args.k : 0);
        const ls_id_kind id_kind = check_id(args, ctx, expert);
        /* Unsorted, a column is its own expert tile. */
        store_if(exists && threadIdx.x == 0 && args.dispatch == LS_UNSORTED,
                 reinterpret_cast<ls_expert_tile *>(ctx.scratch + args.expert_tiles_at) + token,
                 make_uint4(id_kind == LS_ID_EXPERT ? expert : 0, token, 1, 0));
        uint32_t largest = 0;
        reader.for_each_run(reader.length,
                            [&](int, const float(&run)[LS_NORM_RUN]) { largest = largest_of_run(largest, run); });
        const ls_row_scale scale = ls_column_scale_for(id_kind, largest_in_block(largest), bf16);
        store_if(real && threadIdx.x == 0, scale_out, scale.out);
        const int end = real ? padded_k : 0;
        reader.for_each_run(end, [&](int first, const float(&run)[LS_NORM_RUN]) {
            store_if(first < end, operands + first / LS_K_BLOCK * k_block_bytes,
                     vec16_of<WGMMA, FRAGMENTS>(run, scale, bf16));
        });
    });
}

/* A sorted product for the sm_90 GEMM has thousands of slots and no norm, so one warp converts each slot. It reads the
 * row twice, the second time from L1. */
template <bool FRAGMENTS>
static __global__ void __launch_bounds__(ROW_THREADS)
    convert_sorted_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args) {
    constexpr int BATCH = 4;
    pdl_trigger();
    const int slot = static_cast<int>(blockIdx.x) * ROW_WARPS + warp_index();
    pdl_wait(ctx);
    if (slot >= args.padded_tokens) {
        return;
    }
    const int number = sorted_id_at(args, ctx, slot);
    const routed_column column = locate_column(args, max(number, 0));
    const int expert = column.load_expert(number >= 0);
    const int k_blocks = ls_matmul_k_blocks(args.k);
    const auto for_each_run = [&](auto visit) {
#pragma unroll 1
        for (int first = 0; first < k_blocks; first += BATCH) {
            float runs[BATCH][LS_NORM_RUN];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                load_run<true>(column.x, (first + i) * LS_K_BLOCK + lane_index() * LS_NORM_RUN, number < 0 ? 0 : args.k,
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
    const bool bf16 = !FRAGMENTS && ls_matmul_is_bf16(&args);
    const ls_row_scale scale = ls_column_scale_for(check_id(args, ctx, expert), largest_in_warp(largest), bf16);
    store_if(lane_index() == 0, reinterpret_cast<float *>(ctx.scratch + args.scales_at) + slot, scale.out);
    char *operands = ctx.scratch + operand_offset<true, FRAGMENTS>(args, slot);
    for_each_run([&](int k_block, const float(&run)[LS_NORM_RUN]) {
        store_if(k_block < k_blocks, operands + operands_at(args, k_block, 0),
                 vec16_of<true, FRAGMENTS>(run, scale, bf16));
    });
}

template <bool FRAGMENTS> static int launch_conversion(const ls_matmul_args &args, const ls_launch_config *how) {
    if (args.dispatch == LS_SORTED && args.tile.kernel == LS_GEMM_SM90 && is_in_runs(args.activations.x)) {
        return launch<convert_sorted_kernel<FRAGMENTS>>(how, {ls_ceil_div(args.padded_tokens, ROW_WARPS), ROW_THREADS},
                                                        args);
    }
    return with_row_kind(args.activations, true, [&](auto kind) {
        const grid_shape shape = {args.padded_tokens, ROW_THREADS};
        return args.tile.kernel == LS_GEMM_SM90
                   ? launch<convert_kernel<decltype(kind), true, FRAGMENTS>>(how, shape, args)
                   : launch<convert_kernel<decltype(kind), false, FRAGMENTS>>(how, shape, args);
    });
}

static int launch_mainloop(const ls_matmul_args &args, const ls_launch_config *how) {
    if (args.tile.kernel == LS_GEMM_SM80) {
        return launch_gemm_sm80(args, how);
    }
#define LAUNCH(type_group)                                                                                             \
    case LS_TYPE_GROUP_##type_group:                                                                                   \
        return args.tile.kernel == LS_GEMM_SM90 ? launch_gemm_sm90<LS_TYPE_GROUP_##type_group>(args, how)              \
                                                : launch_gemv<LS_TYPE_GROUP_##type_group>(args, how);
    switch (ls_type_group_of(args.parts[0].type)) {
#ifdef LS_WITH_HOPPER
        LS_TYPE_GROUPS(LAUNCH)
#endif
    default: return cudaErrorInvalidValue;
    }
}

int ls_cuda_matmul(const ls_matmul_args *args, const ls_launch_config *how) {
    const ls_launch_config next = config_for_next_kernel(how);
    if (args->dispatch == LS_SORTED) {
        if (const int code = launch_sort_by_expert(*args, how)) {
            return code;
        }
        how = &next;
    }
    const auto convert = ls_matmul_has_fragments(args) ? launch_conversion<true> : launch_conversion<false>;
    if (const int code = convert(*args, how)) {
        return code;
    }
    if (const int code = launch_mainloop(*args, &next)) {
        return code;
    }
    return args->split_k > 1 ? launch_split_k_reduce(*args, &next) : 0;
}
