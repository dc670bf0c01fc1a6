/* The mma.sync GEMM: matmul for more than 16 tokens on every card but Hopper. It has the sm_90 GEMM's jobs, smem tiles,
 * dequantizers and epilogue, but no producer warps. Without setmaxnreg one of those would leave every warp 168
 * registers, and the sums alone take 128.
 * Split   a block for each job. A warp takes one or two warp tiles, and 32 or 64 of the tokens. With two, each ldmatrix
 *         serves twice as many MMAs, without which shared memory would be the limit.
 * Sums    a K block in one set of accumulators, and its K slice in another.
 * Loads   by TMA, by cp.async or through registers: see gemm_mma_loader.cuh.
 * The instruction is a policy: f16_pass here, or byte_product in gemm_int8.cu. */
#ifndef LS_CUDA_GEMM_GEMM_MMA_CUH
#define LS_CUDA_GEMM_GEMM_MMA_CUH

#include "kernels/cuda/gemm/gemm_mma_loader.cuh"
#include "kernels/cuda/gemm/mainloop.cuh"

#include <type_traits>

/* A product serves one warp for one pass over a K block. prepare(quarter) takes that quarter's weights from their stage
 * into registers, which have room for a step's. multiply(quarter) then takes the smem tile whose first row for this warp
 * is at `tokens`. */
template <int WEIGHT_TYPE, int TILES, int TOKENS> struct f16_pass {
    static constexpr int TYPE = WEIGHT_TYPE;
    static constexpr int STEP = ls_step_quarters(TOKENS);
    static constexpr int SIXTEENS = TOKENS / 16;
    static constexpr bool LOOPS = false;
    using sum = float;

    dequantizer<TYPE> halves[2][2];
    uint32_t a[STEP][TILES][QUARTER_MMAS][4];

    METHOD f16_pass(const fragment_source (&rows)[TILES][2])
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
#pragma unroll
        for (int i = 0; i < QUARTER_MMAS * SIXTEENS; i++) {
            const int s = i / SIXTEENS;
            const int sixteen = i % SIXTEENS;
            uint32_t b[4];
            ldmatrix(b, (tokens ^ s * 2 * VEC16) + sixteen * 16 * SMEM_TILE_ROW);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                mma(acc[tile] + sixteen * 8, a[quarter % STEP][tile][s], b[0], b[1]);
                mma(acc[tile] + sixteen * 8 + 4, a[quarter % STEP][tile][s], b[2], b[3]);
            }
            if (i % 2 && i / 2 < 2 * TILES) {
                load(i / 2);
            }
        }
    }

    template <typename Carry> static METHOD void carry(float (&acc)[TILES][TOKENS / 2], Carry carry_sums) {
        carry_sums(acc);
    }

    static METHOD float in_units(float acc) {
        return acc;
    }
};

/* The products of a kernel, one for each of its weight types. */
template <int GROUP> struct f16_products {
    static constexpr int TYPE_GROUP = GROUP;

    static METHOD int lane_offset(int lane) {
        return smem_tile_offset(0, lane / 16 * 8 + lane % 8, lane / 8 % 2);
    }

    template <int TILES, int TOKENS, typename Visitor> static METHOD void with_pass(int type, Visitor visit) {
        with_weight_type<GROUP>(
            type, [&](auto tag) INLINED { visit(static_cast<f16_pass<tag.value, TILES, TOKENS> *>(nullptr)); });
    }
};

/* The Product of mainloop.cuh. It runs the passes over a K block, with one copy of their code. */
template <typename Warp, typename Pass> struct mma_product {
    static constexpr int TYPE = Pass::TYPE;
    static constexpr int TILES = Warp::TILES;
    static constexpr int STEP = Pass::STEP;
    static constexpr int LAST_STEP = QUARTERS - STEP; /* its first quarter */

    static constexpr bool SPREADS = STEP == 1 && !Pass::LOOPS;

    Warp &warp;
    typename Warp::loader_type::weight_cursor weights;
    typename Pass::sum acc[TILES][Warp::ACC] = {};
    k_block_units<ls_has_minimums(TYPE)> last_units[TILES];
    uneven_rows<TYPE> last_uneven[TILES];

    METHOD void load(int piece) const {
        warp.loader.copy_piece(format_of(TYPE), weights, piece);
        if (piece + 1 == Warp::loader_type::PIECES) {
            warp.loader.end_last_step();
        }
    }

    /* A quarter's weights are prepared beside the MMAs of the one before. Those of the last step are all taken before
     * it begins, because it refills their stage. */
    METHOD void move_to(Pass &pass, int next) {
        if (next < LAST_STEP) {
            pass.prepare(next, warp.loader.pass);
            if (next % STEP == 0) {
                warp.loader.begin_step(format_of(TYPE), next / STEP);
            }
        } else if (next == LAST_STEP) {
#pragma unroll
            for (int quarter = LAST_STEP; quarter < QUARTERS; quarter++) {
                pass.prepare(quarter, warp.loader.pass);
            }
            weights = warp.loader.begin_last_step(format_of(TYPE), true);
#pragma unroll
            for (int piece = 0; !SPREADS && piece < Warp::loader_type::PIECES; piece++) {
                load(piece);
            }
        }
    }

    METHOD void run_quarter(Pass &pass, int quarter) {
        pass.multiply(quarter, warp.tokens_at + warp.loader.smem_tile(quarter), acc, [&](int piece) INLINED {
            if (SPREADS && quarter == LAST_STEP) {
                load(piece);
            }
        });
        move_to(pass, quarter + 1);
    }

    METHOD void run_pass() {
        warp.loader.begin_step(format_of(TYPE), 0);
        fragment_source rows[TILES][2];
        warp.find_rows(format_of(TYPE), rows);
        Pass pass(rows);
        pass.prepare(0, warp.loader.pass);
        if constexpr (Pass::LOOPS) {
            /* If it knew where the loop starts, the compiler would make a copy of its first turn. */
#pragma unroll 1
            for (uint32_t quarter = warp.args().k >> 31; quarter < QUARTERS; quarter++) {
                __builtin_assume(quarter < QUARTERS);
                run_quarter(pass, static_cast<int>(quarter));
            }
        } else {
            /* A loop would be too long for the compiler to unroll. */
            run_quarter(pass, 0);
            run_quarter(pass, 1);
            run_quarter(pass, 2);
            run_quarter(pass, 3);
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            last_units[tile] = pass.halves[tile];
            last_uneven[tile] = pass.halves[tile];
        }
    }

    /* It takes one pass. With a loop of its own over the passes, ptxas would spill the slice around that loop. */
    template <typename Carry, typename Rescale> METHOD void multiply(Carry carry, Rescale rescale) {
        run_pass();
        if (__builtin_expect(warp.loader.pass == HIGH_LIMBS, 1)) {
#pragma unroll
            for (int i = 0; i < TILES * Warp::ACC; i++) {
                acc[i / Warp::ACC][i % Warp::ACC] = Pass::in_units(acc[i / Warp::ACC][i % Warp::ACC]);
            }
            rescale(acc);
            memset(acc, 0, sizeof acc);
        } else if (warp.loader.pass == LOW_ACTIVATIONS) {
            Pass::carry(acc, carry);
        }
    }

    METHOD auto units(int tile) const {
        return last_units[tile];
    }

    METHOD auto uneven(int tile) const {
        return last_uneven[tile];
    }

    static constexpr METHOD int chunk_of(int) {
        return 8;
    }

    template <int COUNT>
    METHOD void sum_minimums(int first, const k_block_units<true> (&of)[TILES], float (&minimums)[TILES][8]) const {
        const int lane = fresh_lane_index();
        const int width = warp.args().tile.tokens;
        const int token = warp.first_token() + 2 * first + lane / 16 * 8 + lane % 8;
        uint32_t group_sums[4];
        ldmatrix(group_sums,
                 warp.header() + gemm_loads::header_bytes(width, false) + (lane / 8 % 2 * width + token) * VEC16);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            mma(minimums[tile], of[tile].minimums, group_sums[0], group_sums[1]);
            mma(minimums[tile] + 4, of[tile].minimums, group_sums[2], group_sums[3]);
        }
    }
};

/* The Warp of mainloop.cuh. */
template <typename Products, int TOKENS> struct mma_warp {
    static constexpr int TILES = ls_warp_tiles(TOKENS, ls_is_wide_group(Products::TYPE_GROUP));
    static constexpr int ACC = TOKENS / 2;
    using loader_type = tile_loader<TOKENS, TILES>;

    loader_type &loader;
    const char *memory;
    int tiles_before, tokens_before;
    int rows_at;             /* the offset of the lane's first row in a stage */
    uint32_t tokens_at;      /* the address of its first vec16 in the first smem tile */
    uint32_t misaligned = 0; /* a byte for each of its rows: how far the row starts into a vec16 */

    METHOD mma_warp(loader_type &shared_loader, const char *shared) : loader(shared_loader), memory(shared) {
        const int warp = warp_index();
        const bool is_second = warp >= loader.layout.row_warps;
        tiles_before = (warp - is_second * loader.layout.row_warps) * TILES;
        tokens_before = is_second * TOKENS;
        tokens_at = opaque(static_cast<int>(loader.memory) + tokens_before * SMEM_TILE_ROW +
                           Products::lane_offset(lane_index()));
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            const char *row = loader.warp_tile_at(tiles_before + half / 2)
                                  .weights_of(loader.work.expert_tile.expert, half % 2, lane_index() / ROW_LANES);
            misaligned |= low_bits(row, VEC16 - 1) << 8 * half;
        }
        const int first_row = stage_row(loader.args.gate != LS_IDENTITY, loader.args.tile.rows, tiles_before, 0);
        rows_at = opaque((first_row + lane_index() / ROW_LANES) * loader.layout.formats[loader.part].pitch);
    }

    /* The job once more, so that the main loop need not keep it in registers. */
    METHOD tile_job job() const {
        return tile_job(loader.args, loader.ctx, loader.layout.jobs, opaque(static_cast<int>(blockIdx.x)));
    }

    METHOD const ls_matmul_args &args() const {
        return loader.args;
    }

    METHOD const kernel_context &ctx() const {
        return loader.ctx;
    }

    METHOD const job_layout &jobs() const {
        return loader.layout.jobs;
    }

    METHOD tile_job &place() const {
        return loader.work;
    }

    METHOD int first_tile() const {
        return tiles_before;
    }

    METHOD int first_token() const {
        return tokens_before;
    }

    METHOD uint32_t header() const {
        return loader.memory + loader.header(loader.work.k_block);
    }

    METHOD uint32_t scales() const {
        return header() + tokens_before * sizeof(float);
    }

    METHOD void end_k_block() const {}

    template <typename Visitor> METHOD void with_product(Visitor visit) {
        Products::template with_pass<TILES, TOKENS>(args().parts[loader.part].type, [&](auto *pass) INLINED {
            visit(mma_product<mma_warp, std::remove_pointer_t<decltype(pass)>>{*this});
        });
    }

    METHOD void find_rows(weight_format format, fragment_source (&rows)[TILES][2]) const {
        const int at = loader.work.k_block * format.k_block_bytes;
        const uint32_t offsets = format.most_offset ? misaligned + (at & (VEC16 - 1)) * 0x01010101U : 0;
        const char *first = memory + loader.stage(loader.work.k_block) + rows_at;
        const int fragment = fresh_lane_index() % ROW_LANES;
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            rows[half / 2][half % 2] = {first + (half ? loader.layout.half_rows[half] : 0) * format.pitch +
                                            (offsets >> 8 * half & (VEC16 - 1)),
                                        fragment, memory + loader.args.memory.codebook_at};
        }
    }

    METHOD void only_load() {
        const weight_format format = loader.layout.formats[loader.part];
#pragma unroll 1
        while (!loader.work.is_done()) {
#pragma unroll
            for (int step = 0; step + 1 < loader_type::STEPS; step++) {
                loader.begin_step(format, step);
            }
            loader.begin_last_step(format, false);
            loader.end_last_step();
            loader.work.k_block += loader.pass == HIGH_LIMBS;
        }
    }

    /* The last tile of an expert may have nothing for a warp, which then only loads. Split-K wants every term. */
    METHOD void run() {
        loader.start_activations();
        if (tokens_before < loader.work.expert_tile.count || args().split_k > 1) {
            mainloop<mma_warp>{*this}.run();
        } else {
            only_load();
        }
    }
};

template <typename Products, int TOKENS>
static __global__ void __launch_bounds__(ls_most_mma_warps(TOKENS, ls_is_wide_group(Products::TYPE_GROUP)) * WARP, 1)
    gemm_mma_kernel(const __grid_constant__ kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                    const __grid_constant__ mma_layout layout, const __grid_constant__ weight_tensor_maps tma) {
    extern __shared__ __align__(SMEM_TILE_ROW) char tile_memory[];
    __shared__ loader_state state;
    pdl_trigger();
    if (HAS_TMA && layout.uses_tma) {
        if (threadIdx.x == 0) {
            mbarrier_init(shared_address(state.activations), 1);
            mbarrier_init(shared_address(state.activations + 1), 1);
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
    typename mma_warp<Products, TOKENS>::loader_type loader(args, ctx, layout, tma, tile_memory, state);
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
    constexpr bool IS_WIDE = ls_is_wide_group(Products::TYPE_GROUP);
    const int warp_tokens = ls_warp_tokens(args.tile.tokens, IS_WIDE);
    const int warps = ls_mma_warps(args.tile, IS_WIDE);
    mma_layout layout = {};
    layout.jobs = lay_out_jobs(args, 1);
    for (int part = 0; part < args.part_count; part++) {
        const weight_format format = format_of(args.parts[part].type);
        const int overrun = format.most_offset ? 2 * VEC16 : 0;
        layout.formats[part] = format;
        layout.inner_k_blocks[part] = static_cast<int>((args.parts[part].row_bytes - overrun) / format.k_block_bytes);
    }
    layout.row_warps = warps / (args.tile.tokens / warp_tokens);
    layout.loaded_rows = args.tile.rows / warps;
    layout.quarter_bytes = int64_t{ls_slot_pitch(&args)} * SMEM_TILE_ROW;
    layout.turn_bytes = gemm_mma_loads::turn_bytes(warps * WARP, warp_tokens);
    layout.uses_tma = ls_table_loader(args.table) == LS_TMA;
    layout.smem_tile_bytes = gemm_loads::smem_tile_bytes(args.tile.tokens);
    layout.is_plain = !layout.uses_tma && layout.turn_bytes == layout.smem_tile_bytes;
    for (int half = 0; half < 4; half++) {
        const bool gated = args.gate != LS_IDENTITY;
        layout.half_rows[half] = gated ? half % 2 * args.tile.rows / 2 + half / 2 * HALF_ROWS : half * HALF_ROWS;
    }
    layout.stages_at = args.memory.smem_tiles * layout.smem_tile_bytes;
    layout.phase_bit = args.split_blocks > args.memory.stages ? args.memory.stages : 0;
    const int64_t slots = ls_slot_pitch(&args);
    layout.strips_at[0] = slots * gemm_loads::header_bytes(1, false);
    layout.strips_at[1] = layout.strips_at[0] + slots * VEC16;
    layout.headers_at = layout.quarter_bytes * QUARTERS * layout.jobs.k_blocks;
    layout.header_step = slots * gemm_loads::header_bytes(1, true);
    const weight_tensor_maps tma = layout.uses_tma ? tensor_maps_of(args, args.tile.rows) : weight_tensor_maps{};
    const grid_shape shape = {layout.jobs.jobs, warps * WARP, args.memory.bytes};
    return warp_tokens == 64 ? launch<gemm_mma_kernel<Products, 64>>(how, shape, args, layout, tma)
                             : launch<gemm_mma_kernel<Products, 32>>(how, shape, args, layout, tma);
}

template <int TYPE_GROUP> int launch_gemm_mma(const ls_matmul_args &args, const ls_launch_config *how) {
    return launch_products<f16_products<TYPE_GROUP>>(args, how);
}

#endif
