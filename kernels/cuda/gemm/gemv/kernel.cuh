/* The GEMV whose warps all load, multiply and add. */
#ifndef LS_CUDA_GEMM_GEMV_KERNEL_CUH
#define LS_CUDA_GEMM_GEMV_KERNEL_CUH

#include "kernels/cuda/gemm/gemv/loader.cuh"
#include "kernels/cuda/gemm/gemv/sums.cuh"

/* A warp's K block of every token, and its product with a stage. */
template <int TYPE_GROUP, int GROUPS> struct gemv_multiplier {
    static constexpr bool SUMS = needs_group_sums(TYPE_GROUP);
    static constexpr bool MAY_CONVERT = GROUPS == 1 && !ls_is_wide_group(TYPE_GROUP);
    static constexpr bool TERNARY = TYPE_GROUP == ls_type_group_of(LS_PQ2_0);
    static constexpr bool HAS_BYTES = GROUPS == 1 && (TERNARY || TYPE_GROUP == ls_type_group_of(LS_Q4_K));

    const ls_matmul_args &args;
    const kernel_context &ctx;
    const gemv_grid &grid;
    const gemv_job &job;
    int warp;
    gemv_ring ring;
    uint32_t memory = ring.stages;
    bool in_bytes = HAS_BYTES && args.gemv.is_lone && ls_has_byte_product(job.part->type);
    held_activations<GROUPS> held = {};
    float factor = 1.0F; /* of the norm */

    METHOD char *own_memory() const {
        return stage_pointer(memory + args.gemv.block.lone_at + warp * sizeof(converted_block));
    }

    METHOD const float *own_row() const {
        const unsigned slot = job.expert_tile.first;
        const unsigned token = args.dispatch == LS_DENSE ? 0 : slot / grid.top_k;
        return reinterpret_cast<const float *>(args.activations.x.data + token * args.activations.x.nb[2] +
                                               (slot - token * grid.top_k) * grid.choice_step);
    }

    METHOD void prefetch_gain() const {
#pragma unroll 1
        for (int k_block = warp; MAY_CONVERT && args.gemv.converts && args.activations.gain && k_block < grid.k_blocks;
             k_block += args.gemv.block.consumers) {
            prefetch_l2(args.activations.gain + min(k_block * LS_K_BLOCK + lane_index() * LS_NORM_RUN, args.k - 1));
        }
    }

    /* A K block's runs are one warp's worth of the norm's lanes, so its sum is a subtree of the norm's. */
    METHOD void measure(const run_of_floats &own, float (&sums)[WARP]) {
        const int lane = fresh_lane_index();
        const int consumers = args.gemv.block.consumers;
        run_of_floats x;
        memcpy(x, own, sizeof x);
#pragma unroll 1
        for (int k_block = warp; k_block < grid.k_blocks; k_block += consumers) {
            run_of_floats next;
            load_run<true>(own_row(), (k_block + consumers) * LS_K_BLOCK + lane * LS_NORM_RUN, args.k, 0.0F, next);
            const float sum = add_lanes<WARP>(ls_run_squares(x));
            store_shared_if(lane == 0, shared_address(sums + k_block), sum);
            memcpy(x, next, sizeof x);
        }
        sync_among(1, consumers * WARP);
        const float sum = add_lanes<WARP>(lane < grid.k_blocks ? sums[lane] : 0.0F);
        factor = ls_norm_factor(sum, args.k, args.activations.eps);
    }

    METHOD void convert(int k_block, bool is_first, float (&sums)[WARP], uint4 (&limbs)[2]) {
        const ls_normed_rows &rows = args.activations;
        const int lane = fresh_lane_index();
        const int first = k_block * LS_K_BLOCK + lane * LS_NORM_RUN;
        const int following = first + args.gemv.block.consumers * LS_K_BLOCK;
        const float *row = own_row();
        run_of_floats x;
        load_run<true>(row, first, args.k, 0.0F, x);
        if (rows.normalise) {
            run_of_floats gain;
            load_run<true>(rows.gain, first, rows.gain ? args.k : 0, 1.0F, gain);
            if (is_first) {
                measure(x, sums);
            }
#pragma unroll
            for (int i = 0; i < LS_NORM_RUN; i++) {
                x[i] = x[i] * (first < args.k ? factor : 0.0F) * gain[i];
            }
        } else {
            prefetch_l1(row + min(following, args.k - 1));
        }
        const block_header header = convert_k_block<true, SUMS>(
            x, args.refining_peak, [](auto &, float) {},
            [&](uint4 operands, bool low) INLINED { limbs[low] = operands; });
        held.scale = lane == 0 ? header.scale : 0.0F;
        held.low_limbs = __any_sync(ALL_LANES, is_refined(header.scale)) ? FOLDED : NO_LOW_LIMBS;
#pragma unroll
        for (int limb = 0; SUMS && limb < 2; limb++) {
            held.group_sums[0][limb] = __shfl_sync(ALL_LANES, header.group_sums, lane % ROW_LANES * MMA_PAIRS + limb);
        }
    }

    METHOD void take_activations(int k_block, bool is_first, float (&sums)[WARP]) {
        const gemv_pass pass = {job.expert_tile.first, k_block < grid.k_blocks ? job.expert_tile.count : 0, k_block};
        if constexpr (MAY_CONVERT) {
            uint4 limbs[2] = {};
            if (args.gemv.converts) {
                convert(k_block, is_first, sums, limbs);
            } else if (in_bytes) {
                held.template load_lone<SUMS>(args, ctx, pass, limbs);
            }
            if (HAS_BYTES && in_bytes) {
                byte_activations bytes = {own_memory()};
                bytes.take<TERNARY>(job.part->type, limbs, held.low_limbs);
#pragma unroll
                for (int i = 0; i < MMA_PAIRS; i++) {
                    held.pairs[i][0] = i < QUARTERS ? bytes.operands.quarters[i % QUARTERS] : uint4{};
                }
                held.group_sums[0][0] = TERNARY ? bytes.block_sum : held.group_sums[0][0];
                return;
            }
            if (args.gemv.converts) {
                held.spread(limbs, reinterpret_cast<converted_fragment *>(own_memory()));
                return;
            }
        }
        held.template load<SUMS>(args, ctx, pass);
    }

    template <int TYPE> METHOD accumulators<GROUPS> multiply_in_f16(const fragment_source (&sources)[2], int k_block) {
        const gemv_pass pass = {job.expert_tile.first, job.expert_tile.count, k_block};
        accumulators<GROUPS> carries = {};
        if (__builtin_expect(held.low_limbs == IN_SCRATCH, 0)) {
            carries = find_carries<TYPE>(args, sources, held.source(args, ctx, pass, fresh_lane_index()), held);
        }
        dequantizer<TYPE> halves[2] = {sources[0], sources[1]};
        accumulators<GROUPS> values = mma_k_block(halves, held, args.k >> 31, carries);
        uneven_rows<TYPE>(halves).template add_to<GROUPS * 4>(
            args, ctx, {k_block, pass.first, pass.count, false},
            [&](int half) INLINED { return sources[half].k_block; }, &values.of[0][0]);
        return values;
    }

    template <int TYPE, bool IN_BYTES>
    METHOD accumulators<GROUPS> multiply(const uint32_t (&rows)[2], int k_block, int fragment) {
        using format = k_block_format<TYPE>;
        if (format::ELEMENTS < LS_K_BLOCK && __builtin_expect(k_block == grid.short_k_block, 0)) {
            clear_tails(rows, args.k % LS_K_BLOCK / format::ELEMENTS * ls_block_bytes(TYPE), format::BYTES);
        }
        const char *codebook = stage_pointer(memory + args.gemv.block.codebook_at);
        const fragment_source sources[2] = {{stage_pointer(rows[0]), fragment, codebook},
                                            {stage_pointer(rows[1]), fragment, codebook}};
        if constexpr (IN_BYTES) {
            const byte_activations bytes = {own_memory(),
                                            {{held.pairs[0][0], held.pairs[1][0], held.pairs[2][0], held.pairs[3][0]}},
                                            static_cast<int32_t>(held.group_sums[0][0])};
            accumulators<1> values;
            bytes.multiply_k_block(type_tag<TYPE>(), sources, held.low_limbs, held.group_sums[0], values.of[0]);
            return values;
        } else {
            return multiply_in_f16<TYPE>(sources, k_block);
        }
    }

    /* Where this lane's row of a half has the warp's K block, from the start of a stage. */
    template <int TYPE> METHOD uint32_t place_of(int tile, int half, int k_block) const {
        using format = k_block_format<TYPE>;
        const int row = half * HALF_ROWS + fresh_lane_index() / ROW_LANES;
        const unsigned start =
            low_bits(job.matrices[half], LS_VEC16 - 1) + (k_block - warp) * format::BYTES +
            static_cast<unsigned>(job.row_of(tile, row)) * static_cast<unsigned>(job.part->row_bytes);
        return row * args.gemv.block.pitch + warp * format::BYTES + (format::IS_ALIGNED ? 0 : start % LS_VEC16);
    }

    METHOD void finish_stage() {
        __syncwarp();
        mbarrier_arrive_if(!LSX_ONE || lane_index() == 0, ring.barrier(gemv_ring::DONE));
        ring.advance();
    }

    /* Tiles lie a multiple of eight rows apart, so their rows are aligned alike unless their size is odd. */
    template <int TYPE, bool IN_BYTES> METHOD void take_pass(int tile, int end, int k_block) {
        const ls_gemv_block &block = args.gemv.block;
        const int lane = fresh_lane_index();
        const int count = job.expert_tile.count;
        const int scaled_token = token_of_lane(lane % ROW_LANES, lane);
        const uint32_t own = block.values_at + warp * LS_GEMV_VALUE_BYTES;
        const uint32_t values_at = own + lane % ROW_LANES * block.pair_bytes + lane / ROW_LANES * sizeof(float4);
        const uint32_t scale_at =
            own + scaled_token / 2 * block.pair_bytes + SCALES_AT + scaled_token % 2 * sizeof(float);
        const uint32_t places[2] = {place_of<TYPE>(tile, 0, k_block), place_of<TYPE>(tile, 1, k_block)};
#pragma unroll 1
        do {
            const uint32_t stage = ring.memory();
            const auto row_of = [&](int half) INLINED {
                return stage + (ls_block_bytes(TYPE) % 2 && !k_block_format<TYPE>::IS_ALIGNED
                                    ? place_of<TYPE>(tile, half, k_block)
                                    : places[half]);
            };
            ring.wait(gemv_ring::FULL);
            STAMP_ONCE(4);
            STAMP(8);
            const accumulators<GROUPS> values =
                multiply<TYPE, IN_BYTES>({row_of(0), row_of(1)}, k_block, lane % ROW_LANES);
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const float *four = values.of[group];
                store_shared_if(group * GROUP_TOKENS + lane % ROW_LANES * 2 < count,
                                stage + values_at + group * ROW_LANES * block.pair_bytes,
                                uint4{ls_bits(four[0]), ls_bits(four[2]), ls_bits(four[1]), ls_bits(four[3])});
            }
            store_shared_if(scaled_token < count, stage + scale_at, held.scale);
            finish_stage();
            STAMP_ONCE(5);
            STAMP(9);
        } while (++tile < end);
    }

    METHOD void run(float (&squares)[WARP]) {
        const ls_gemv_block &block = args.gemv.block;
#pragma unroll 1
        for (int run = 0; run < job.tiles; run += block.run_tiles) {
            const int end = min(run + block.run_tiles, job.tiles);
#pragma unroll 1
            for (int k_block = warp; k_block - warp < grid.k_blocks; k_block += block.consumers) {
                if (k_block >= grid.k_blocks) {
#pragma unroll 1
                    for (int tile = run; tile < end; tile++) {
                        ring.wait(gemv_ring::FULL);
                        finish_stage();
                    }
                    continue;
                }
                take_activations(k_block, run == 0 && k_block == warp, squares);
                STAMP_ONCE(3);
                with_weight_type<TYPE_GROUP>(job.part->type, [&](auto tag) INLINED {
                    if constexpr (HAS_BYTES && ls_has_byte_product(tag.value)) {
                        if (in_bytes) {
                            take_pass<tag.value, true>(run, end, k_block);
                            return;
                        }
                    }
                    take_pass<tag.value, false>(run, end, k_block);
                });
            }
        }
    }
};

template <int TYPE_GROUP, int TOKENS>
static __global__ void __maxnreg__(TOKENS > 8 ? 128 : LSX_REGS)
    gemv2_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                 const __grid_constant__ gemv_grid grid) {
    __shared__ uint64_t barriers[LS_GEMV_MOST_STAGES][gemv_ring::KINDS];
    __shared__ float squares[WARP];
    STAMP_START();
    const ls_gemv_block &block = args.gemv.block;
    const bool is_dense = args.dispatch == LS_DENSE;
    if (is_dense) {
        pdl_trigger();
    }
    const int warp = warp_index();
    /* The addresses go through a shuffle, or ptxas would compute them again for each stage. */
    const gemv_ring ring = {block, __shfl_sync(ALL_LANES, shared_address(barriers), 0),
                            __shfl_sync(ALL_LANES, shared_address(gemv_stages), 0)};
    /* A barrier takes some 50 cycles to make, so the warps share that. */
#pragma unroll 1
    for (int i = warp; i < block.stages * gemv_ring::KINDS; i += block.warps) {
        const int kind = i % gemv_ring::KINDS;
        const int arrivals = kind == gemv_ring::FULL   ? half_stage::arrivals(args.gemv.loader)
                             : kind == gemv_ring::DONE ? block.consumers * (LSX_ONE ? 1 : WARP)
                                                       : block.adders * WARP;
        if (lane_index() == 0) {
            mbarrier_init(ring.barriers + i * sizeof(uint64_t), arrivals);
        }
    }
    load_codebook<TYPE_GROUP>(args, gemv_stages + block.codebook_at);
    gemv_job job(args, grid);
    if (!args.weights_prefetchable || (!is_dense && !args.ids_prefetchable)) {
        pdl_wait(ctx);
    }
    if (!is_dense) {
        job.find_expert(args, ctx, grid);
    }
    __syncthreads();
    if (warp < block.consumers) {
        gemv_multiplier<TYPE_GROUP, TOKENS / GROUP_TOKENS> consumer{args, ctx, grid, job, warp, ring};
        consumer.prefetch_gain();
        pdl_wait(ctx);
        STAMP(2);
        consumer.run(squares);
    } else if (const int adder = warp - block.consumers - block.producers; adder < 0) {
        fence_async_proxy(); /* shows the barriers to TMA */
        gemv_loader{args, grid, job, warp - block.consumers, ring}.run();
    } else {
        pdl_wait(ctx);
        /* A routed product triggers only now, so that later products can prefetch the ids. */
        if (!is_dense) {
            pdl_trigger();
        }
        gemv_adder{args, ctx, grid, job, adder * WARP_TOKENS + lane_index() / HALF_ROWS, ring}.run();
    }
}

template <int TYPE_GROUP> int launch_gemv2(const ls_matmul_args &args, const ls_launch_config *how) {
    const ls_gemv_plan &plan = args.gemv;
    const ls_view &x = args.activations.x;
    gemv_grid grid = {};
    for (int part = 0; part < LS_MATMUL_PARTS; part++) {
        const int blocks = plan.part_blocks[part];
        const int tiles = blocks ? ls_matmul_row_tiles(&args, part) : 0;
        const bool is_followed = part < ls_matmul_outputs(&args);
        grid.parts[part] = {is_followed ? grid.blocks : INT32_MAX, blocks, blocks ? tiles / blocks : 0,
                            blocks ? tiles % blocks : 0, ls_k_block_bytes(args.parts[part].type)};
        grid.blocks += blocks;
    }
    const int64_t blocks = int64_t{grid.blocks} * args.expert_tiles;
    if (blocks < 1) {
        return cudaErrorInvalidValue;
    }
    grid.k_blocks = ls_matmul_k_blocks(args.k);
    grid.short_k_block = args.k / LS_K_BLOCK;
    grid.top_k = static_cast<int>(args.experts.ne[0]);
    grid.choice_step = x.ne[1] > 1 ? x.nb[1] : 0;
    for (int part = 0; part < args.ahead_count; part++) {
        grid.ahead_end = ls_max(grid.ahead_end, args.ahead[part].size);
    }
#ifdef LSX_TRACE
    trace_launch(args, how, blocks);
#endif
    const grid_shape shape = {blocks, plan.block.warps * WARP, plan.block.bytes};
    return args.tile.tokens == GROUP_TOKENS
               ? launch<gemv2_kernel<TYPE_GROUP, GROUP_TOKENS>>(how, shape, args, grid)
               : launch<gemv2_kernel<TYPE_GROUP, 2 * GROUP_TOKENS>>(how, shape, args, grid);
}

#endif
