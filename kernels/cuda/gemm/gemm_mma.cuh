/* The mma.sync GEMM: matmul for more than 16 tokens on every card but Hopper. It runs mainloop.cuh as the sm_90 GEMM
 * does, but has no producer warps. Without setmaxnreg one of those would leave every warp 168 registers, and the sums
 * alone take 128.
 * Split   a block for each job. A warp takes one or two warp tiles, and 32 or 64 of the tokens. With two, each ldmatrix
 *         serves twice as many MMAs, without which shared memory would be the limit.
 * Loads   by TMA, by cp.async or through registers: see gemm_mma_loader.cuh.
 * Bound   by the tensor cores on GeForce cards. On Hopper an MMA takes 6 cycles in which its scheduler issues nothing
 *         else, so there every other instruction counts too.
 * The instruction is a Pass of gemm_mma_product.cuh: f16_pass here, or one of gemm_int8.cu. */
#ifndef LS_CUDA_GEMM_GEMM_MMA_CUH
#define LS_CUDA_GEMM_GEMM_MMA_CUH

#include "kernels/cuda/gemm/gemm_mma_product.cuh"
#include "kernels/cuda/gemm/mainloop.cuh"

#include <type_traits>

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

/* The Passes of a kernel, one for each of its weight types. They all read a lane's activations from `lane_offset`. */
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

/* For a condition that all lanes share. Without the vote, ptxas takes Turing's warps for diverged from there on. */
DEVICE bool is_uniformly(bool condition) {
    return HAS_CP_ASYNC ? condition : __any_sync(ALL_LANES, condition);
}

/* The Warp of mainloop.cuh. */
template <typename Products, int TOKENS> struct mma_warp {
    static constexpr int TILES = ls_warp_tiles(TOKENS, ls_is_wide_group(Products::TYPE_GROUP));
    static constexpr int ACC = TOKENS / 2;
    using loader_type = tile_loader<TOKENS, TILES>;

    loader_type &loader;
    const char *memory;
    int tokens_before;
    uint32_t tokens_at; /* the address of the lane's first vec16 in the first smem tile */
    /* One register has the lane's first row of a stage in its high half, and a nibble for each of its rows: how far that
     * starts into a vec16. */
    uint32_t lane_rows;

    METHOD mma_warp(loader_type &shared_loader, const char *shared) : loader(shared_loader), memory(shared) {
        tokens_before = warp_index() >= loader.layout.row_warps ? TOKENS : 0;
        tokens_at = opaque(static_cast<int>(loader.memory) + first_token() * SMEM_TILE_ROW +
                           Products::lane_offset(lane_index()));
        int misaligned = 0;
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            const char *row = loader.warp_tile_at(first_tile() + half / 2)
                                  .weights_of(loader.work.expert_tile.expert, half % 2, lane_index() / ROW_LANES);
            misaligned |= low_bits(row, VEC16 - 1) << 4 * half;
        }
        const int first_row = stage_row(loader.args.gate != LS_IDENTITY, loader.args.tile.rows, first_tile(), 0);
        lane_rows = (first_row + lane_index() / ROW_LANES) << 16 | misaligned;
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

    /* The warps along the rows are a power of two. */
    METHOD int first_tile() const {
        return static_cast<int>(fresh_thread() / WARP & (loader.layout.row_warps - 1)) * TILES;
    }

    METHOD int first_token() const {
        return tokens_before;
    }

    METHOD uint32_t header() const {
        return loader.memory + loader.header(loader.work.k_block);
    }

    METHOD uint32_t scales() const {
        return header() + first_token() * sizeof(float);
    }

    METHOD void end_k_block() const {}

    template <typename Visitor> METHOD void with_product(Visitor visit) {
        Products::template with_pass<TILES, TOKENS>(args().parts[loader.part].type, [&](auto *pass) INLINED {
            visit(mma_product<mma_warp, std::remove_pointer_t<decltype(pass)>>{*this});
        });
    }

    METHOD void find_rows(weight_format format, fragment_source (&rows)[TILES][2]) const {
        const int at = loader.work.k_block * format.k_block_bytes;
        const uint32_t packed = opaque(static_cast<int>(lane_rows));
        const char *first = memory + loader.stage(loader.work.k_block) + (packed >> 16) * format.pitch;
        const int fragment = fresh_lane_index() % ROW_LANES;
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            rows[half / 2][half % 2] = {first + (half ? loader.layout.half_rows[half] : 0) * format.pitch +
                                            (format.most_offset ? ((packed >> 4 * half) + at) % VEC16 : 0),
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
        if (is_uniformly(first_token() < loader.work.expert_tile.count) || args().split_k > 1) {
            mainloop<mma_warp>{*this}.run();
        } else {
            only_load();
        }
    }
};

template <typename Products, int TOKENS>
DEVICE void run_block(const kernel_context &ctx, const ls_matmul_args &args, const mma_layout &layout,
                      const weight_tensor_maps &tma) {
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
    if (is_uniformly(loader.work.expert_tile.count == 0)) {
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

/* Turing's shared memory seldom holds two blocks, so its warps may take all the registers. Its table has no rows for the
 * instances that would still spill. */
template <typename Products, int TOKENS>
static __global__ void
__launch_bounds__(ls_most_mma_warps(HAS_CP_ASYNC ? TOKENS : 64, ls_is_wide_group(Products::TYPE_GROUP)) * WARP, 1)
    gemm_mma_kernel(const __grid_constant__ kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                    const __grid_constant__ mma_layout layout, const __grid_constant__ weight_tensor_maps tma) {
    constexpr int LOADER = HAS_CP_ASYNC ? LS_CP_ASYNC : LS_PLAIN_LOADS;
    if constexpr (ls_has_registers_for(LOADER, TOKENS, ls_is_wide_group(Products::TYPE_GROUP))) {
        run_block<Products, TOKENS>(ctx, args, layout, tma);
    } else {
        __trap();
    }
}

template <typename Products> static int launch_products(const ls_matmul_args &args, const ls_launch_config *how) {
    constexpr bool IS_WIDE = ls_is_wide_group(Products::TYPE_GROUP);
    const int warp_tokens = ls_warp_tokens(args.tile.tokens, IS_WIDE);
    const int warps = ls_mma_warps(args.tile, IS_WIDE);
    const mma_layout layout = lay_out_mma(args, warp_tokens, warps);
    const weight_tensor_maps tma = layout.uses_tma ? tensor_maps_of(args, args.tile.rows) : weight_tensor_maps{};
    const grid_shape shape = {layout.jobs.jobs, warps * WARP, args.memory.bytes};
    return warp_tokens == 64 ? launch<gemm_mma_kernel<Products, 64>>(how, shape, args, layout, tma)
                             : launch<gemm_mma_kernel<Products, 32>>(how, shape, args, layout, tma);
}

template <int TYPE_GROUP> int launch_gemm_mma(const ls_matmul_args &args, const ls_launch_config *how) {
    return launch_products<f16_products<TYPE_GROUP>>(args, how);
}

#endif
