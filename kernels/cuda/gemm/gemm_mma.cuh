/* The mma.sync GEMM: matmul for more than 16 tokens on every card but Hopper. It has the sm_90 GEMM's jobs, smem tiles,
 * dequantizers and epilogue, but no producer warps. Without setmaxnreg one of those would leave every warp 168
 * registers, and the sums alone take 128.
 * Split   a block for each job. A warp takes one or two warp tiles, and 32 or 64 of the tokens. With two, each ldmatrix
 *         serves twice as many MMAs, without which shared memory would be the limit.
 * Sums    a K block in one set of accumulators, and its K slice in another.
 * Loads   by TMA, by cp.async or through registers: see gemm_mma_loader.cuh.
 * A Product policy multiplies one pass over a K block: f16_product here, or byte_product in gemm_int8.cu. */
#ifndef LS_CUDA_GEMM_GEMM_MMA_CUH
#define LS_CUDA_GEMM_GEMM_MMA_CUH

#include "kernels/cuda/gemm/gemm_mma_loader.cuh"
#include "kernels/cuda/gemm/uneven.cuh"

/* What a Product works on. */
template <int TILES, int TOKENS> struct warp_operands {
    tile_loader<TOKENS> &loader;
    fragment_source rows[TILES][2];
    uint32_t tokens; /* the address of the warp's first token, in the first smem tile */
    uneven_place place;
    float (&slice)[TILES][TOKENS / 2];
};

template <int TYPE_GROUP, bool LSX = false> struct f16_product {
    using sum = float;
    static constexpr int CODEBOOKS = TYPE_GROUP;
    static constexpr bool IS_WIDE = ls_is_wide_group(TYPE_GROUP);
    static constexpr bool HAS_MINIMUMS = TYPE_GROUP == ls_type_group_of(LS_Q4_K);

    template <int TYPE, int TILES, int TOKENS>
    static METHOD void multiply_type(const warp_operands<TILES, TOKENS> &from, float (&acc)[TILES][TOKENS / 2],
                                     k_block_units<true> (&units)[TILES]) {
        dequantizer<TYPE> halves[2][2] = {{from.rows[0][0], from.rows[0][1]},
                                          {from.rows[TILES - 1][0], from.rows[TILES - 1][1]}};
        const int lane = fresh_lane();
        const uint32_t lane_at = from.tokens + smem_tile_offset(0, lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            if (quarter > 0) {
                from.loader.begin_quarter(quarter);
            }
            uint32_t a[TILES][QUARTER_MMAS][4];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                fetch_quarter(halves[tile], quarter);
            }
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                constexpr bool HAS_LOW_LIMBS = ls_rule_of(TYPE) == LS_FLOAT_RULE;
                HAS_LOW_LIMBS &&from.loader.pass == LOW_WEIGHTS
                    ? dequantize_quarter<HAS_LOW_LIMBS>(halves[tile], quarter, a[tile])
                    : dequantize_quarter(halves[tile], quarter, a[tile]);
            }
#pragma unroll
            for (int i = 0; i < QUARTER_MMAS * TOKENS / 16; i++) {
                const int s = i / (TOKENS / 16);
                const int sixteen = i % (TOKENS / 16);
                uint32_t b[4];
                ldmatrix(b,
                         ((lane_at + from.loader.smem_tile(quarter)) ^ s * 2 * VEC16) + sixteen * 16 * SMEM_TILE_ROW);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    mma(acc[tile] + sixteen * 8, a[tile][s], b[0], b[1]);
                    mma(acc[tile] + sixteen * 8 + 4, a[tile][s], b[2], b[3]);
                }
                /* Else ptxas starts so many loads at once that sums spill. */
                if (!LSX && TILES == 2 && i == QUARTER_MMAS * TOKENS / 32 - 1) {
                    scheduling_barrier(from.loader.args.k >> 31);
                }
            }
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            if constexpr (ls_has_minimums(TYPE)) {
                units[tile] = halves[tile];
            } else {
                units[tile] = {};
                units[tile].units[0] = halves[tile][0].unit;
                units[tile].units[1] = halves[tile][1].unit;
            }
            /* What the MMAs give an uneven block is 0, so the order of the two additions does not matter. */
            if (from.loader.pass == HIGH_LIMBS) {
                uneven_rows<TYPE>(halves[tile])
                    .template add_to<TOKENS / 2>(
                        from.loader.args, from.loader.ctx, from.place,
                        [&](int half) INLINED { return from.rows[tile][half].k_block; }, from.slice[tile]);
            }
        }
    }

    template <typename... Operands> static METHOD void multiply(int type, Operands &...operands) {
        with_weight_type<TYPE_GROUP>(type, [&](auto tag) INLINED { multiply_type<tag.value>(operands...); });
    }

    static METHOD float carry(float low_sum, float scale) {
        return carry_of(low_sum, scale);
    }
};

/* Scales a K block and adds it to its K slice. `scales` and `sums` are at the warp's first token. */
template <bool MINIMUMS, typename Sum, int TILES, int ACC>
DEVICE void add_k_block(const k_block_units<true> (&units)[TILES], uint32_t scales, uint32_t sums, int strip_bytes,
                        bool is_unscaled, const Sum (&acc)[TILES][ACC], float (&slice)[TILES][ACC]) {
    const int lane = fresh_lane();
    uint32_t b[4] = {};
#pragma unroll
    for (int i = 0; i < ACC; i += 4) {
        if (MINIMUMS && i % 8 == 0) {
            ldmatrix(b, sums + lane / 8 % 2 * strip_bytes + (2 * i + lane / 16 * 8 + lane % 8) * VEC16);
        }
        const float2 pair = is_unscaled ? float2{1.0F, 1.0F} : scales_of(scales, i);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float minimums[4] = {};
            if constexpr (MINIMUMS) {
                mma(minimums, units[tile].minimums, b[i % 8 / 2], b[i % 8 / 2 + 1]);
            }
#pragma unroll
            for (int n = i; n < i + 4; n++) {
                const float sum = static_cast<float>(acc[tile][n]);
                const float value =
                    MINIMUMS ? units[tile].value(n, sum, minimums[n % 4]) : sum * units[tile].units[n / 2 % 2];
                slice[tile][n] = fmaf(value, fabsf(n % 2 ? pair.y : pair.x), slice[tile][n]);
            }
        }
    }
}

template <typename Product, int TOKENS> struct mma_warp {
    static constexpr int TILES = ls_warp_tiles(TOKENS, Product::IS_WIDE);
    static constexpr int ACC = TOKENS / 2;

    tile_loader<TOKENS> &loader;
    const char *memory;
    int first_tile, first_token;
    int rows_at;             /* the offset of the lane's first row in a stage */
    uint32_t misaligned = 0; /* a byte for each of its rows: how far the row starts into a vec16 */
    float slice[TILES][ACC] = {};

    METHOD mma_warp(tile_loader<TOKENS> &shared_loader, const char *shared) : loader(shared_loader), memory(shared) {
        const int warp = warp_index();
        const bool is_second = warp >= loader.layout.row_warps;
        first_tile = (warp - is_second * loader.layout.row_warps) * TILES;
        first_token = is_second * TOKENS;
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            const char *row = loader.warp_tile_at(first_tile + half / 2)
                                  .weights_of(loader.work.expert_tile.expert, half % 2, lane_index() / ROW_LANES);
            misaligned |= low_bits(row, VEC16 - 1) << 8 * half;
        }
        rows_at = opaque(loader.lane_row(2 * first_tile));
    }

    /* The job once more, so that the main loop need not keep it in registers. */
    METHOD tile_job job() const {
        return tile_job(loader.args, loader.ctx, loader.layout.jobs, opaque(static_cast<int>(blockIdx.x)));
    }

    METHOD ls_expert_tile tokens(const ls_expert_tile &all) const {
        return {all.expert, all.first + first_token, min(all.count - first_token, TOKENS), 0};
    }

    METHOD bool is_unscaled() const {
        return TOKENS <= LS_MOST_SLICE_SPLIT_TOKENS && ls_splits_k_slices(&loader.args);
    }

    /* The last tile of an expert may have nothing for a warp, which then only loads. */
    METHOD bool has_tokens() const {
        return first_token < loader.work.expert_tile.count;
    }

    METHOD uint32_t scales() const {
        return loader.memory + loader.header(loader.work.k_block) + first_token * sizeof(float);
    }

    METHOD warp_operands<TILES, TOKENS> operands() {
        const ls_expert_tile mine = tokens(loader.work.expert_tile);
        const uneven_place place = {loader.work.k_block, mine.first, mine.count, !is_unscaled()};
        warp_operands<TILES, TOKENS> from = {loader, {}, loader.memory + first_token * SMEM_TILE_ROW, place, slice};
        const int at = loader.work.k_block * loader.format().k_block_bytes;
        const uint32_t offsets = misaligned + (at & (VEC16 - 1)) * 0x01010101U;
        const char *first = memory + loader.stage(loader.work.k_block) + rows_at;
        const int fragment = fresh_lane() % ROW_LANES;
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            from.rows[half / 2][half % 2] = {first + loader.row_step(half) + (offsets >> 8 * half & (VEC16 - 1)),
                                             fragment, memory + loader.args.memory.codebook_at};
        }
        return from;
    }

    /* Runs every pass over a K block from `pass` on. The sums of the low limbs are carried into the last. */
    METHOD void multiply(int pass, typename Product::sum (&acc)[TILES][ACC], k_block_units<true> (&units)[TILES]) {
#pragma unroll 1
        for (;; pass--) {
            loader.begin_pass(pass);
            if (has_tokens()) {
                const warp_operands<TILES, TOKENS> from = operands();
                Product::multiply(loader.format().type, from, acc, units);
            } else {
#pragma unroll
                for (int quarter = 1; quarter < QUARTERS; quarter++) {
                    loader.begin_quarter(quarter);
                }
                memset(units, 0, sizeof units);
            }
            if (__builtin_expect(pass == HIGH_LIMBS, 1)) {
                return;
            }
            if (pass == LOW_ACTIVATIONS) {
#pragma unroll
                for (int i = 0; i < TILES * ACC; i += 2) {
                    const float2 pair = scales_of(scales(), i % ACC);
                    auto *sums = acc[i / ACC] + i % ACC;
                    sums[0] = Product::carry(sums[0], pair.x);
                    sums[1] = Product::carry(sums[1], pair.y);
                }
            }
        }
    }

    METHOD void add(const k_block_units<true> (&units)[TILES], const typename Product::sum (&acc)[TILES][ACC]) {
        const int width = loader.args.tile.tokens;
        const uint32_t sums = loader.memory + loader.header(loader.work.k_block) +
                              gemm_loads::header_bytes(width, false) + first_token * VEC16;
        Product::HAS_MINIMUMS &&loader.format().has_minimums
            ? add_k_block<Product::HAS_MINIMUMS>(units, scales(), sums, width * VEC16, is_unscaled(), acc, slice)
            : add_k_block<false>(units, scales(), sums, 0, is_unscaled(), acc, slice);
    }

    /* Hands on the K slice that `k_block` has ended. */
    METHOD void end_term(int k_block, float4 (&totals)[TILES][ACC / 4]) {
        const ls_matmul_args &args = loader.args;
        const int threads = args.tile.rows / WARP_TILE_ROWS * WARP;
        float4 *term = nullptr;
        if (args.split_k > 1) {
            term = job().term_in_scratch(args, loader.ctx, loader.layout.jobs, k_block) +
                   first_token / GROUP_TOKENS * threads + first_tile * WARP + fresh_lane();
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            k_slice_sink<1> sink{term + tile * WARP, in_local_memory(args, totals[tile]), k_block < LS_SLICE_BLOCKS};
            sink.take(args, slice[tile], threads, loader.work.is_done());
        }
    }

    METHOD void mainloop() {
        float4 totals[TILES][ACC / 4];
        int pass = loader.start_activations();
#pragma unroll 1
        do {
            typename Product::sum acc[TILES][ACC] = {};
            k_block_units<true> units[TILES];
            multiply(pass, acc, units);
            pass = loader.follows() ? loader.next_pass() : HIGH_LIMBS;
            loader.release_stage();
            add(units, acc);
            const int k_block = loader.work.k_block;
            if (__builtin_expect(loader.work.advance(), 0) || is_unscaled()) {
                end_term(k_block, totals);
            }
        } while (!loader.work.is_done());
    }

    METHOD void run() {
        mainloop();
        const tile_job work = job();
#pragma unroll 1
        for (int tile = 0; tile < TILES && loader.args.split_k == 1 && has_tokens(); tile++) {
            const warp_tile rows(loader.args, loader.layout.jobs.tiles, work.row_tile, loader.args.tile.rows,
                                 first_tile + tile);
            rows.gated ? store_tile<true>(loader.args, loader.ctx, rows, tokens(work.expert_tile), slice[0])
                       : store_tile<false>(loader.args, loader.ctx, rows, tokens(work.expert_tile), slice[0]);
#pragma unroll
            for (int i = 0; i < ACC; i++) {
                slice[0][i] = slice[TILES - 1][i];
            }
        }
    }
};

template <typename Product, int TOKENS>
static __global__ void __launch_bounds__(ls_most_mma_warps(TOKENS) * WARP, 1)
    gemm_mma_kernel(const __grid_constant__ kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                    const __grid_constant__ mma_layout layout, const __grid_constant__ weight_tensor_maps tma) {
    extern __shared__ __align__(SMEM_TILE_ROW) char tile_memory[];
    __shared__ mma_barriers barriers;
    pdl_trigger();
    if (HAS_TMA && layout.uses_tma) {
        if (threadIdx.x == 0) {
            mbarrier_init(shared_address(&barriers.activations), 1);
            mbarrier_init(shared_address(&barriers.weights), 1);
        }
        fence_barrier_init();
        __syncthreads();
    }
    const bool can_prefetch = args.weights_prefetchable && args.dispatch == LS_DENSE;
    if (!can_prefetch) {
        pdl_wait(ctx);
    }
    tile_loader<TOKENS> loader(args, ctx, layout, tma, tile_memory, barriers);
    if (loader.work.expert_tile.count == 0) {
        return;
    }
    loader.load_weights(loader.work.k_block);
    load_codebook<Product::CODEBOOKS>(args, tile_memory + args.memory.codebook_at);
    mma_warp<Product, TOKENS> warp(loader, tile_memory);
    if (can_prefetch) {
        pdl_wait(ctx);
    }
    warp.run();
}

template <typename Product> static int launch_product(const ls_matmul_args &args, const ls_launch_config *how) {
    const int warp_tokens = ls_warp_tokens(args.tile.tokens);
    const int warps = ls_mma_warps(args.tile, Product::IS_WIDE);
    mma_layout layout = {};
    layout.jobs = lay_out_jobs(args, 1);
    for (int part = 0; part < args.part_count; part++) {
        const int type = args.parts[part].type;
        layout.parts[part] = {type, static_cast<int>(args.parts[part].row_bytes), ls_k_block_bytes(type), ls_row_pitch(type),
                              ls_rule_of(type) == LS_FLOAT_RULE ? LOW_WEIGHTS : LOW_ACTIVATIONS, ls_has_minimums(type)};
    }
    layout.row_warps = warps / (args.tile.tokens / warp_tokens);
    layout.warp_halves = args.tile.rows / HALF_ROWS / warps;
    layout.quarter_bytes = int64_t{ls_slot_pitch(&args)} * SMEM_TILE_ROW;
    layout.turn_bytes = gemm_mma_loads::turn_bytes(warps * WARP, warp_tokens);
    layout.uses_tma = ls_table_loader(args.table) == LS_TMA;
    const weight_tensor_maps tma = layout.uses_tma ? tensor_maps_of(args) : weight_tensor_maps{};
    const grid_shape shape = {layout.jobs.jobs, warps * WARP, args.memory.bytes};
    return warp_tokens == 64 ? launch<gemm_mma_kernel<Product, 64>>(how, shape, args, layout, tma)
                             : launch<gemm_mma_kernel<Product, 32>>(how, shape, args, layout, tma);
}

template <int TYPE_GROUP> int launch_gemm_mma(const ls_matmul_args &args, const ls_launch_config *how) {
#ifdef LS_WITH_HOPPER
    if constexpr (TYPE_GROUP == LS_TYPE_GROUP_COMMON) {
        if (getenv("LSX_FREE")) {
            return launch_product<f16_product<TYPE_GROUP, true>>(args, how);
        }
    }
#endif
    return launch_product<f16_product<TYPE_GROUP>>(args, how);
}

#endif
