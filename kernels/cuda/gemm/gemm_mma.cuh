/* The mma.sync GEMM: matmul for more than 16 tokens on every card but Hopper. It has the sm_90 GEMM's jobs, smem tiles,
 * dequantizers and epilogue, but no producer warps. Without setmaxnreg one of those would leave every warp 168
 * registers, and the sums alone take 128.
 * Split   a block for each job. A warp takes one or two warp tiles, and 32 or 64 of the tokens. With two, each ldmatrix
 *         serves twice as many MMAs, without which shared memory would be the limit.
 * Sums    a K block in one set of accumulators, and its K slice in another.
 * Loads   by TMA, by cp.async or through registers: see gemm_mma_loader.cuh.
 * The instruction is a policy: f16_product here, or byte_product in gemm_int8.cu. */
#ifndef LS_CUDA_GEMM_GEMM_MMA_CUH
#define LS_CUDA_GEMM_GEMM_MMA_CUH

#include "kernels/cuda/gemm/gemm_mma_loader.cuh"
#include "kernels/cuda/gemm/uneven.cuh"

#include <type_traits>

/* A product serves one warp for one pass over a K block. prepare(quarter) takes that quarter's weights from their stage
 * into registers, which have room for a step's. multiply(quarter) then takes the smem tile whose first row for this warp
 * is at `tokens`. On its way it calls load(0) and load(1). */
template <int WEIGHT_TYPE, int TILES, int TOKENS> struct f16_product {
    static constexpr int TYPE = WEIGHT_TYPE;
    static constexpr int STEP = ls_step_quarters(TOKENS);
    static constexpr int SIXTEENS = TOKENS / 16;
    using sum = float;

    dequantizer<TYPE> halves[2][2];
    uint32_t a[STEP][TILES][QUARTER_MMAS][4];

    METHOD f16_product(const fragment_source (&rows)[TILES][2])
        : halves{{rows[0][0], rows[0][1]}, {rows[TILES - 1][0], rows[TILES - 1][1]}} {}

    METHOD void prepare(int quarter, int pass) {
        constexpr bool HAS_LOW_LIMBS = ls_rule_of(TYPE) == LS_FLOAT_RULE;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            fetch_quarter(halves[tile], quarter);
            if (HAS_LOW_LIMBS && pass == LOW_WEIGHTS) {
                dequantize_quarter<HAS_LOW_LIMBS>(halves[tile], quarter, a[quarter % STEP][tile]);
            } else {
                dequantize_quarter(halves[tile], quarter, a[quarter % STEP][tile]);
            }
        }
    }

    template <typename Load>
    METHOD void multiply(int quarter, uint32_t tokens, float (&acc)[TILES][TOKENS / 2], Load load) const {
        const int lane = fresh_lane();
        const uint32_t lane_at = tokens + smem_tile_offset(0, lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
        for (int i = 0; i < QUARTER_MMAS * SIXTEENS; i++) {
            const int s = i / SIXTEENS;
            const int sixteen = i % SIXTEENS;
            uint32_t b[4];
            ldmatrix(b, (lane_at ^ s * 2 * VEC16) + sixteen * 16 * SMEM_TILE_ROW);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                mma(acc[tile] + sixteen * 8, a[quarter % STEP][tile][s], b[0], b[1]);
                mma(acc[tile] + sixteen * 8 + 4, a[quarter % STEP][tile][s], b[2], b[3]);
            }
            if (i == 2 || i == 5) {
                load(i == 5);
            }
        }
    }

    static METHOD float carry(float low_sum, float scale) {
        return carry_of(low_sum, scale);
    }
};

/* The products of a kernel, one for each of its weight types. */
template <int GROUP> struct f16_products {
    static constexpr int TYPE_GROUP = GROUP;

    template <int TILES, int TOKENS, typename Visitor> static METHOD void with_product(int type, Visitor visit) {
        with_weight_type<GROUP>(
            type, [&](auto tag) INLINED { visit(static_cast<f16_product<tag.value, TILES, TOKENS> *>(nullptr)); });
    }
};

template <typename Products, int TOKENS> struct mma_warp {
    static constexpr int TILES = ls_warp_tiles(TOKENS, ls_is_wide_group(Products::TYPE_GROUP));
    static constexpr int ACC = TOKENS / 2;
    static constexpr int STEP = tile_loader<TOKENS>::STEP;
    static constexpr int STEPS = tile_loader<TOKENS>::STEPS;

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

    METHOD warp_tile rows_of(const tile_job &work, int tile) const {
        return warp_tile(loader.args, loader.layout.jobs.tiles, work.row_tile, loader.args.tile.rows,
                         first_tile + tile);
    }

    METHOD ls_expert_tile tokens(const ls_expert_tile &all) const {
        return {all.expert, all.first + first_token, min(all.count - first_token, TOKENS), 0};
    }

    METHOD bool is_unscaled() const {
        return TOKENS <= LS_MOST_SLICE_SPLIT_TOKENS && ls_splits_k_slices(&loader.args);
    }

    /* The last tile of an expert may have nothing for a warp, which then only loads. Split-K wants every term. */
    METHOD bool has_tokens() const {
        return first_token < loader.work.expert_tile.count || loader.args.split_k > 1;
    }

    METHOD uint32_t scales() const {
        return loader.memory + loader.header(loader.work.k_block) + first_token * sizeof(float);
    }

    METHOD void find_rows(weight_format format, fragment_source (&rows)[TILES][2]) const {
        const int at = loader.work.k_block * format.k_block_bytes;
        const uint32_t offsets = format.is_aligned ? 0 : misaligned + (at & (VEC16 - 1)) * 0x01010101U;
        const char *first = memory + loader.stage(loader.work.k_block) + rows_at;
        const int fragment = fresh_lane() % ROW_LANES;
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            rows[half / 2][half % 2] = {first + loader.rows_before(half) * format.pitch +
                                            (offsets >> 8 * half & (VEC16 - 1)),
                                        fragment, memory + loader.args.memory.codebook_at};
        }
    }

    /* Scales the eight accumulators from `first` on and adds them to their K slice. */
    template <bool MINIMUMS, typename Sum>
    METHOD void add_to_slice(int first, const k_block_units<MINIMUMS> (&units)[TILES], const Sum (&acc)[TILES][ACC]) {
        uint32_t sums[4] = {};
        if constexpr (MINIMUMS) {
            const int lane = fresh_lane();
            const int width = loader.width();
            ldmatrix(sums, loader.memory + loader.header(loader.work.k_block) + gemm_loads::header_bytes(width, false) +
                               (lane / 8 % 2 * width + first_token + 2 * first + lane / 16 * 8 + lane % 8) * VEC16);
        }
#pragma unroll
        for (int i = first; i < first + 8; i += 4) {
            const float2 loaded = scales_of(scales(), i);
            const float2 pair = is_unscaled() ? float2{1.0F, 1.0F} : loaded;
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                float minimums[4] = {};
                if constexpr (MINIMUMS) {
                    mma(minimums, units[tile].minimums, sums[i % 8 / 2], sums[i % 8 / 2 + 1]);
                }
#pragma unroll
                for (int n = i; n < i + 4; n++) {
                    const float value = units[tile].value(n, static_cast<float>(acc[tile][n]), minimums[n % 4]);
                    slice[tile][n] = fmaf(value, fabsf(n % 2 ? pair.y : pair.x), slice[tile][n]);
                }
            }
        }
    }

    /* The stage may have been refilled, so the weights come from global memory. */
    template <int TYPE> METHOD void add_uneven(int tile, uneven_rows<TYPE> uneven) {
        if (__builtin_expect(uneven.bits != 0, 0)) {
            const tile_job work = job();
            const ls_expert_tile mine = tokens(work.expert_tile);
            const int k_block = loader.work.k_block;
            const auto k_block_of = [&](int half) INLINED {
                return rows_of(work, tile).weights_of(mine.expert, half, fresh_lane() / ROW_LANES) +
                       k_block * k_block_format<TYPE>::BYTES;
            };
            uneven.template add_to<ACC>(loader.args, loader.ctx, {k_block, mine.first, mine.count, !is_unscaled()},
                                        k_block_of, slice[tile]);
        }
    }

    template <typename Product>
    METHOD void add_k_block(const Product &product, const typename Product::sum (&acc)[TILES][ACC]) {
        k_block_units<ls_has_minimums(Product::TYPE)> units[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            units[tile] = product.halves[tile];
        }
#pragma unroll
        for (int first = 0; first < ACC; first += 8) {
            add_to_slice(first, units, acc);
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            add_uneven<Product::TYPE>(tile, product.halves[tile]);
        }
    }

    template <int QUARTER, typename Product>
    METHOD void run_quarter(Product &product, typename Product::sum (&acc)[TILES][ACC]) {
        constexpr weight_format FORMAT = format_of(Product::TYPE);
        constexpr int LAST_STEP = QUARTERS - STEP; /* its first quarter */
        if constexpr (QUARTER == LAST_STEP) {
#pragma unroll
            for (int quarter = QUARTER; quarter < QUARTERS; quarter++) {
                product.prepare(quarter, loader.pass);
            }
        }
        if constexpr (QUARTER % STEP == 0) {
            loader.begin_step(FORMAT, QUARTER / STEP);
        }
        if constexpr (QUARTER < LAST_STEP) {
            product.prepare(QUARTER, loader.pass);
        }
        const auto load = [&](int piece) INLINED {
            if (QUARTER % STEP == 0) {
                loader.continue_step(FORMAT, QUARTER / STEP, piece);
            }
        };
        product.multiply(QUARTER, loader.memory + loader.smem_tile(QUARTER) + first_token * SMEM_TILE_ROW, acc, load);
    }

    /* A loop over the quarters would be too long for the compiler to unroll. */
    template <typename Product> METHOD Product run_pass(typename Product::sum (&acc)[TILES][ACC]) {
        constexpr weight_format FORMAT = format_of(Product::TYPE);
        fragment_source rows[TILES][2];
        find_rows(FORMAT, rows);
        Product product(rows);
        run_quarter<0>(product, acc);
        run_quarter<1>(product, acc);
        run_quarter<2>(product, acc);
        run_quarter<3>(product, acc);
        return product;
    }

    /* Runs up to the end of a term of the sum. The sums of a K block's low limbs are carried into its last pass. */
    template <typename Product> METHOD void mainloop() {
        typename Product::sum acc[TILES][ACC] = {};
        bool has_ended = false;
#pragma unroll 1
        do {
            const Product product = run_pass<Product>(acc);
            if (__builtin_expect(loader.pass == HIGH_LIMBS, 1)) {
                add_k_block(product, acc);
                has_ended = loader.work.advance() || is_unscaled();
                memset(acc, 0, sizeof acc);
            } else if (loader.pass == LOW_ACTIVATIONS) {
#pragma unroll
                for (int i = 0; i < TILES * ACC; i += 2) {
                    const float2 pair = scales_of(scales(), i % ACC);
                    auto *sums = acc[i / ACC] + i % ACC;
                    sums[0] = Product::carry(sums[0], pair.x);
                    sums[1] = Product::carry(sums[1], pair.y);
                }
            }
        } while (!has_ended);
    }

    METHOD void only_load() {
        const weight_format format = loader.layout.formats[loader.part];
#pragma unroll 1
        while (!loader.work.is_done()) {
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                loader.begin_step(format, step);
                loader.continue_step(format, step, 0);
                loader.continue_step(format, step, 1);
            }
            loader.work.k_block += loader.pass == HIGH_LIMBS;
        }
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

    METHOD void run() {
        loader.start_activations();
        if (!has_tokens()) {
            only_load();
            return;
        }
        float4 totals[TILES][ACC / 4];
#pragma unroll 1
        do {
            Products::template with_product<TILES, TOKENS>(
                loader.args.parts[loader.part].type,
                [&](auto *product) INLINED { mainloop<std::remove_pointer_t<decltype(product)>>(); });
            end_term(loader.work.k_block - 1, totals);
        } while (!loader.work.is_done());
        const tile_job work = job();
#pragma unroll 1
        for (int tile = 0; tile < TILES && loader.args.split_k == 1; tile++) {
            const warp_tile rows = rows_of(work, tile);
            rows.gated ? store_tile<true>(loader.args, loader.ctx, rows, tokens(work.expert_tile), slice[0])
                       : store_tile<false>(loader.args, loader.ctx, rows, tokens(work.expert_tile), slice[0]);
#pragma unroll
            for (int i = 0; i < ACC; i++) {
                slice[0][i] = slice[TILES - 1][i];
            }
        }
    }
};

template <typename Products, int TOKENS>
static __global__ void __launch_bounds__(ls_most_mma_warps(TOKENS, ls_is_wide_group(Products::TYPE_GROUP)) * WARP, 1)
    gemm_mma_kernel(const __grid_constant__ kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                    const __grid_constant__ mma_layout layout, const __grid_constant__ weight_tensor_maps tma) {
    extern __shared__ __align__(SMEM_TILE_ROW) char tile_memory[];
    __shared__ tma_state state;
    pdl_trigger();
    if (HAS_TMA && layout.uses_tma) {
        if (threadIdx.x == 0) {
            mbarrier_init(shared_address(&state.activations), 1);
            mbarrier_init(shared_address(state.stages), 1);
            mbarrier_init(shared_address(state.stages + 1), 1);
        }
        fence_barrier_init();
        __syncthreads();
    }
    const bool can_prefetch = args.weights_prefetchable && args.dispatch == LS_DENSE;
    if (!can_prefetch) {
        pdl_wait(ctx);
    }
    tile_loader<TOKENS> loader(args, ctx, layout, tma, tile_memory, state);
    if (loader.work.expert_tile.count == 0) {
        return;
    }
    loader.start_weights();
    load_codebook<Products::TYPE_GROUP>(args, tile_memory + args.memory.codebook_at);
    mma_warp<Products, TOKENS> warp(loader, tile_memory);
    if (can_prefetch) {
        pdl_wait(ctx);
    }
    warp.run();
}

template <typename Products> static int launch_products(const ls_matmul_args &args, const ls_launch_config *how) {
    const int warp_tokens = ls_warp_tokens(args.tile.tokens);
    const int warps = ls_mma_warps(args.tile, ls_is_wide_group(Products::TYPE_GROUP));
    mma_layout layout = {};
    layout.jobs = lay_out_jobs(args, 1);
    for (int part = 0; part < args.part_count; part++) {
        layout.formats[part] = format_of(args.parts[part].type);
    }
    layout.row_warps = warps / (args.tile.tokens / warp_tokens);
    layout.warp_halves = args.tile.rows / HALF_ROWS / warps;
    layout.quarter_bytes = int64_t{ls_slot_pitch(&args)} * SMEM_TILE_ROW;
    layout.turn_bytes = gemm_mma_loads::turn_bytes(warps * WARP, warp_tokens);
    layout.uses_tma = ls_table_loader(args.table) == LS_TMA;
    layout.branches = layout.uses_tma || layout.turn_bytes < gemm_loads::smem_tile_bytes(args.tile.tokens);
    layout.phase_bit = args.split_blocks > args.memory.stages ? args.memory.stages : 0;
    layout.slots = ls_slot_pitch(&args);
    layout.headers_at = layout.quarter_bytes * QUARTERS * layout.jobs.k_blocks;
    layout.header_step = int64_t{layout.slots} * gemm_loads::header_bytes(1, true);
    const weight_tensor_maps tma = layout.uses_tma ? tensor_maps_of(args) : weight_tensor_maps{};
    const grid_shape shape = {layout.jobs.jobs, warps * WARP, args.memory.bytes};
    return warp_tokens == 64 ? launch<gemm_mma_kernel<Products, 64>>(how, shape, args, layout, tma)
                             : launch<gemm_mma_kernel<Products, 32>>(how, shape, args, layout, tma);
}

template <int TYPE_GROUP> int launch_gemm_mma(const ls_matmul_args &args, const ls_launch_config *how) {
    return launch_products<f16_products<TYPE_GROUP>>(args, how);
}

#endif
