/* The GEMV's consumer warps. Each multiplies one K block of every stage, and leaves its values there for the adders. */
#ifndef LS_CUDA_GEMM_GEMV_CONSUMER_CUH
#define LS_CUDA_GEMM_GEMV_CONSUMER_CUH

#include "kernels/cuda/gemm/gemv_bytes.cuh"
#include "kernels/cuda/gemm/gemv_product.cuh"
#include "kernels/cuda/gemm/uneven.cuh"

LS_CONSTANT_FN bool needs_group_sums(int type_group) {
#define LS_NEEDS_SUMS(name, ...) (ls_type_group_of(LS_##name) == type_group && ls_has_minimums(LS_##name)) ||
    return LS_MATMUL_TYPES(LS_NEEDS_SUMS) false;
#undef LS_NEEDS_SUMS
}

/* Zeroes the bytes past the end of a row. They would otherwise count toward the block's largest scale. */
DEVICE void clear_tails(const uint32_t (&rows)[2], int first, int end) {
#pragma unroll 1
    for (int at = first; at < end; at += ROW_LANES) { /* a loop that diverged would cost the uniform registers */
        if (at + lane_index() % ROW_LANES < end) {
            *stage_pointer(rows[0] + at + lane_index() % ROW_LANES) = 0;
            *stage_pointer(rows[1] + at + lane_index() % ROW_LANES) = 0;
        }
    }
    fence_async_proxy(); /* TMA may write here next */
    __syncwarp();
}

template <int TYPE_GROUP, int TOKENS> struct gemv_consumer {
    static constexpr int GROUPS = groups_of(TOKENS);
    static constexpr bool SUMS = needs_group_sums(TYPE_GROUP);
    static constexpr bool MAY_CONVERT = GROUPS == 1 && !ls_is_wide_group(TYPE_GROUP);
    static constexpr bool TERNARY = TYPE_GROUP == ls_type_group_of(LS_PQ2_0);
    static constexpr bool HAS_BYTES = TOKENS == 1 || (GROUPS == 1 && TYPE_GROUP == ls_type_group_of(LS_Q4_K));

    const ls_matmul_args &args;
    const kernel_context &ctx;
    const gemv_grid &grid;
    const gemv_job &job;
    int warp;
    gemv_ring ring;
    uint32_t memory = ring.stages;
    held_activations<GROUPS> held = {};
    bool is_first = true;    /* of the passes */
    uint32_t copy_phase = 1; /* of the last copy by TMA */

    METHOD bool is_in_bytes() const {
        return TOKENS == 1 || (HAS_BYTES && args.gemv.is_lone && ls_has_byte_product(job.part->type));
    }

    /* A consumer's own shared memory has the copy of its next K block, and then room to rearrange a lone token. */
    METHOD uint32_t copy_address() const {
        return memory + args.gemv.block.own_at + warp * args.gemv.block.own_bytes;
    }

    METHOD char *lone_memory() const {
        return stage_pointer(copy_address() + args.gemv.block.own_bytes - LS_GEMV_LONE_BYTES);
    }

    /* Starts to copy a K block from scratch, whose loads would otherwise queue behind the weights when they are due. */
    METHOD void copy_activations(int k_block) {
        const header_layout headers{args};
        const int operand_bytes = args.gemv.block.copied_operands;
        const int own = fresh_lane_index() * LS_VEC16;
        const char *operands = ctx.scratch + k_block_at(args, k_block);
        const char *header = ctx.scratch + headers.scale_at(k_block, 0);
        if constexpr (HAS_TMA) {
            if (args.gemv.loader == LS_TMA) {
                const auto header_bytes = static_cast<uint32_t>(headers.k_block_bytes());
                if (is_first && lane_index() == 0) {
                    mbarrier_init(ring.copied(warp), 1);
                }
                fence_async_proxy();
                __syncwarp();
                if (elect_one()) {
                    mbarrier_expect_tx(ring.copied(warp), operand_bytes + header_bytes);
                    tma_load(copy_address(), operands, operand_bytes, ring.copied(warp));
                    tma_load(copy_address() + operand_bytes, header, header_bytes, ring.copied(warp));
                }
                __syncwarp();
                copy_phase ^= 1;
                return;
            }
        }
        __syncwarp();
#pragma unroll 2
        for (int at = 0; at < operand_bytes; at += WARP * LS_VEC16) {
            cp_async(copy_address() + at + own, operands + at + own);
        }
#pragma unroll
        for (int at = own, turn = 0; turn < GROUPS; turn++, at += WARP * LS_VEC16) {
            cp_async_if(at < headers.k_block_bytes(), copy_address() + operand_bytes + at, header + at);
        }
    }

    METHOD lane_sources find_activations(int k_block, bool is_dealt) const {
        const bool is_copied = args.gemv.block.copied_operands && !is_first;
        const uint64_t copy = generic_address(copy_address());
        const auto scratch = reinterpret_cast<uint64_t>(ctx.scratch);
        return {args, is_copied ? copy : scratch + k_block_at(args, k_block),
                is_copied ? copy + args.gemv.block.copied_operands : scratch + header_layout{args}.scale_at(k_block, 0),
                job.expert_tile.first, is_dealt};
    }

    /* The addresses are worked out before this, so that the first loads follow it at once. */
    METHOD void wait_for_activations() const {
        if (is_first) {
            pdl_wait(ctx);
        }
        if (args.gemv.block.copied_operands && !is_first) {
            HAS_TMA &&args.gemv.loader == LS_TMA ? mbarrier_wait(ring.copied(warp), copy_phase) : cp_async_wait_all();
            __syncwarp();
        }
    }

    METHOD void take_activations(int k_block) {
        const gemv_pass pass = {job.expert_tile.first, job.expert_tile.count, k_block};
        uint4 limbs[2] = {};
        held = {}; /* or the last pass's would seem to live on */
        if (MAY_CONVERT && args.gemv.converts) {
            if constexpr (MAY_CONVERT) {
                const own_conversion conversion{args, grid, pass.first, warp};
                wait_for_activations();
                conversion.convert<SUMS>(k_block, is_first, ring.squares(), held, limbs);
                if (!is_in_bytes()) {
                    held.spread(limbs, reinterpret_cast<converted_fragment *>(lone_memory()));
                }
            }
        } else {
            const lane_sources from = find_activations(k_block, is_in_bytes());
            wait_for_activations();
            is_in_bytes() ? held.template load_lone<SUMS>(args, ctx, from, pass, limbs)
                          : held.template load<SUMS>(args, ctx, from, pass);
        }
        if (is_in_bytes()) {
            byte_activations bytes = {lone_memory()};
            bytes.take<TERNARY>(job.part->type, limbs, held.low_limbs);
#pragma unroll
            for (int i = 0; i < MMA_PAIRS; i++) {
                held.pairs[i][0] = i < QUARTERS ? bytes.operands.quarters[i % QUARTERS] : uint4{};
            }
            held.group_sums[0][0] = TERNARY ? bytes.block_sum : held.group_sums[0][0];
        }
        mbarrier_arrive_if(is_first, ring.started());
    }

    template <int TYPE> METHOD accumulators<GROUPS> multiply_in_f16(const fragment_source (&sources)[2], int k_block) {
        const gemv_pass pass = {job.expert_tile.first, job.expert_tile.count, k_block};
        accumulators<GROUPS> carries = {};
        if (__builtin_expect(held.low_limbs == IN_SCRATCH, 0)) {
            carries = find_carries<TYPE>(
                args, sources,
                [&]() INLINED { return held.source(args, ctx, pass, static_cast<int>(in_one_register(lane_index()))); },
                held);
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
            const byte_activations bytes = {lone_memory(),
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

    /* The same for this lane's values of the first group. */
    METHOD uint32_t place_of_values() const {
        const ls_gemv_block &block = args.gemv.block;
        const int lane = fresh_lane_index();
        return block.values_at + warp * LS_GEMV_VALUE_BYTES + lane % ROW_LANES * block.pair_bytes +
               lane / ROW_LANES * sizeof(float4);
    }

    METHOD void finish_stage() {
        mbarrier_arrive_if(true, ring.barrier(gemv_ring::DONE));
        ring.advance();
    }

    /* Leaves the values and the scales in the stage. `own` is where this lane's values of the first group go. */
    METHOD void leave(const accumulators<GROUPS> &values, uint32_t own, int lane) const {
        const ls_gemv_block &block = args.gemv.block;
        const int count = job.expert_tile.count;
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const float *four = values.of[group];
            store_shared_if(group * GROUP_TOKENS + lane % ROW_LANES * 2 < count,
                            own + group * ROW_LANES * block.pair_bytes,
                            uint4{ls_bits(four[0]), ls_bits(four[2]), ls_bits(four[1]), ls_bits(four[3])});
        }
        const unsigned token = token_of_lane(lane % ROW_LANES, lane);
        store_shared_if(token < count,
                        ring.memory() + block.values_at + warp * LS_GEMV_VALUE_BYTES + SCALES_AT +
                            token / 2 * block.pair_bytes + token % 2 * sizeof(float),
                        held.scale);
    }

    /* What follows from the lane's index is worked out for each stage, unless there are registers to keep it. Tiles lie a
     * multiple of eight rows apart, and those types' rows have an even size, so they are aligned alike in every tile. */
    template <int TYPE, bool IN_BYTES> METHOD void take_pass(int tile, int end, int k_block) {
        constexpr bool KEEPS_PLACES = IN_BYTES || (TYPE_GROUP == LS_TYPE_GROUP_COMMON && IS_HOPPER);
        const ls_gemv_block &block = args.gemv.block;
        const int kept_lane = fresh_lane_index();
        const auto lane = [&]() INLINED { return IN_BYTES ? kept_lane : fresh_lane_index(); };
        const uint32_t kept[3] = {place_of<TYPE>(tile, 0, k_block), place_of<TYPE>(tile, 1, k_block),
                                  place_of_values()};
#pragma unroll 1
        do {
            const uint32_t stage = ring.memory();
            const uint32_t first = stage + (KEEPS_PLACES ? kept[0] : place_of<TYPE>(tile, 0, k_block));
            const uint32_t second = k_block_format<TYPE>::IS_ALIGNED
                                        ? first + HALF_ROWS * block.pitch
                                        : stage + (KEEPS_PLACES ? kept[1] : place_of<TYPE>(tile, 1, k_block));
            ring.wait(gemv_ring::FULL);
            const accumulators<GROUPS> values = multiply<TYPE, IN_BYTES>({first, second}, k_block, lane() % ROW_LANES);
            leave(values, stage + (KEEPS_PLACES ? kept[2] : place_of_values()), lane());
            finish_stage();
        } while (++tile < end);
    }

    METHOD void run() {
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
                take_activations(k_block);
                const bool has_more = k_block + block.consumers < grid.k_blocks;
                if (block.copied_operands && (has_more || end < job.tiles)) {
                    copy_activations(has_more ? k_block + block.consumers : warp);
                }
                with_weight_type<TYPE_GROUP>(job.part->type, [&](auto tag) INLINED {
                    if constexpr (HAS_BYTES && ls_has_byte_product(tag.value)) {
                        if (is_in_bytes()) {
                            take_pass<tag.value, true>(run, end, k_block);
                            return;
                        }
                    }
                    if constexpr (TOKENS > 1) {
                        take_pass<tag.value, false>(run, end, k_block);
                    }
                });
                is_first = false;
            }
        }
    }
};

#endif
