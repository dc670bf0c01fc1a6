/* The GEMV's consumer warps. Each multiplies one K block of every stage, and hands its values to the epilogue warp. */
#ifndef LS_CUDA_GEMM_GEMV_CONSUMER_CUH
#define LS_CUDA_GEMM_GEMV_CONSUMER_CUH

#include "kernels/cuda/gemm/gemv_activations.cuh"
#include "kernels/cuda/gemm/uneven.cuh"

template <int GROUPS> struct accumulators { float of[GROUPS][4]; };

LS_CONSTANT_FN bool needs_group_sums(int type_group) {
#define LS_NEEDS_SUMS(name, ...) (ls_type_group_of(LS_##name) == type_group && ls_has_minimums(LS_##name)) ||
    return LS_MATMUL_TYPES(LS_NEEDS_SUMS) false;
#undef LS_NEEDS_SUMS
}

/* Multiplies one limb of a K block by the activations that are held. MMA s adds to chain s % CHAINS. */
template <bool LOW_WEIGHTS, int TYPE, int GROUPS, int CHAINS>
DEVICE void mma_limbs(dequantizer<TYPE> (&halves)[2], const held_activations<GROUPS> &held, uint32_t zero,
                      accumulators<GROUPS> (&chains)[CHAINS]) {
    fetch_quarter(halves, 0);
#pragma unroll
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        uint32_t a[QUARTER_MMAS][4];
        dequantize_quarter<LOW_WEIGHTS>(halves, quarter, a);
        if (quarter + 1 < QUARTERS) {
            fetch_quarter(halves, quarter + 1);
        }
#pragma unroll
        for (int i = 0; i < QUARTER_MMAS * GROUPS; i++) {
            const int s = i / GROUPS;
            const uint4 &pair = held.pairs[quarter * 2 + s / 2][i % GROUPS];
            mma(chains[s % CHAINS].of[i % GROUPS], a[s], s % 2 ? pair.z : pair.x, s % 2 ? pair.w : pair.y);
        }
        if constexpr (ls_rule_of(TYPE) == LS_FLOAT_RULE) {
            scheduling_barrier(zero); /* or ptxas would spill registers to overlap the quarters */
        }
    }
}

/* Finds what the low limbs in scratch carry into the accumulators. They borrow the registers of the high limbs, which
 * are at `operands`. */
template <int TYPE, int GROUPS>
DEVICE accumulators<GROUPS> find_carries(const ls_matmul_args &args, const fragment_source (&rows)[2],
                                         const char *operands, held_activations<GROUPS> &held) {
    accumulators<GROUPS> acc[1] = {};
    float scales[GROUPS];
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        scales[group] = __shfl_sync(ALL_LANES, held.scale, group, ROW_LANES);
    }
    if constexpr (ls_rule_of(TYPE) == LS_FLOAT_RULE) {
        dequantizer<TYPE> halves[2] = {rows[0], rows[1]};
        mma_limbs<true>(halves, held, args.k >> 31, acc);
    }
    held.load_refined(scales, operands + args.low_limbs_at);
    dequantizer<TYPE> halves[2] = {rows[0], rows[1]};
    mma_limbs<false>(halves, held, args.k >> 31, acc);
    held.load_refined(scales, operands);
#pragma unroll
    for (int i = 0; i < GROUPS * 4; i++) {
        acc[0].of[i / 4][i % 4] = carry_of(acc[0].of[i / 4][i % 4], scale_of_accumulator(scales[i / 4], i));
    }
    scheduling_barrier(args.k >> 31);
    return acc[0];
}

/* The same from folded limbs, whose sums lie two lanes further on. */
DEVICE void add_folded_carries(float (&acc)[4], float scale) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        acc[i] +=
            carry_of(__shfl_xor_sync(ALL_LANES, acc[i], LS_GEMV_FOLDED_TOKENS / 2), scale_of_accumulator(scale, i));
    }
}

/* Returns the K block's values. An SM has few consumers, so each keeps two MMAs under way. The sums are exact, in
 * any order. */
template <int TYPE, int GROUPS>
DEVICE accumulators<GROUPS> mma_k_block(dequantizer<TYPE> (&halves)[2], const held_activations<GROUPS> &held,
                                        uint32_t zero, const accumulators<GROUPS> &carries) {
    constexpr bool MINIMUMS = ls_has_minimums(TYPE);
    accumulators<GROUPS> chains[2 / GROUPS] = {carries};
    mma_limbs<false>(halves, held, zero, chains);
    const k_block_units<MINIMUMS> units(halves);
    float minimums[GROUPS][4] = {};
#pragma unroll
    for (int group = 0; MINIMUMS && group < GROUPS; group++) {
        mma(minimums[group], units.minimums, held.group_sums[group][0], held.group_sums[group][1]);
    }
    accumulators<GROUPS> values = chains[0];
    if constexpr (GROUPS == 1) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values.of[0][i] += chains[1].of[0][i];
        }
        if (ls_rule_of(TYPE) != LS_FLOAT_RULE && __builtin_expect(held.low_limbs == FOLDED, 0)) {
            add_folded_carries(values.of[0], held.scale);
        }
    }
#pragma unroll
    for (int i = 0; i < GROUPS * 4; i++) {
        values.of[i / 4][i % 4] = units.value(i % 4, values.of[i / 4][i % 4], minimums[i / 4][i % 4]);
    }
    return values;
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
    static constexpr int HANDOVERS = gemv_shared<TOKENS>::HANDOVERS;
    static constexpr bool SUMS = needs_group_sums(TYPE_GROUP);
    static constexpr bool MAY_CONVERT = GROUPS == 1 && !ls_is_wide_group(TYPE_GROUP);
    static constexpr bool IN_BYTES = TOKENS == 1;

    const ls_matmul_args &args;
    const kernel_context &ctx;
    const gemv_layout &layout;
    gemv_shared<TOKENS> &shared;
    uint32_t stages;
    int warp;
    weight_pipeline pipeline{shared.weights, args.gemv.memory.stages};
    pipeline_state<HANDOVERS> handover{shared.handover, HANDOVERS};
    int4 info = {}; /* the first four words of a stage_info */
    uint32_t stage = 0, offset = 0;
    gemv_pass pass = {}; /* with this warp's own K block */
    held_activations<GROUPS> held = {};
    byte_activations bytes = {own_memory()}; /* if IN_BYTES, in place of held.pairs */

    /* For a lone token only. */
    METHOD char *own_memory() const {
        return stage_pointer(stages + args.gemv.memory.lone_at + warp * sizeof(converted_block));
    }

    METHOD void wait_stage() {
        pipeline.wait_full();
        stage = stages + pipeline.stage * WARP_TILE_ROWS * args.gemv.memory.pitch;
        info = *reinterpret_cast<const int4 *>(&shared.infos[pipeline.stage]);
        offset =
            *reinterpret_cast<const uint16_t *>(shared.infos[pipeline.stage].offset[fresh_lane_index() / ROW_LANES]);
    }

    METHOD void hand_over(const accumulators<GROUPS> &values) {
        const int lane = fresh_lane_index();
        handover.wait_empty();
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const float *four = values.of[group];
            store_shared_if(lane % shared.APART == 0,
                            shared_address(&shared.values[warp][handover.stage][group][lane / shared.APART]),
                            uint4{ls_bits(four[0]), ls_bits(four[1]), ls_bits(four[2]), ls_bits(four[3])});
        }
        store_shared_if(lane % ROW_LANES < GROUPS,
                        shared_address(&shared.scales[warp][handover.stage][lane % GROUPS][lane / ROW_LANES]),
                        held.scale);
        mbarrier_arrive_if(true, handover.full());
        handover.advance();
    }

    template <int TYPE> METHOD accumulators<GROUPS> multiply_in_f16(const fragment_source (&sources)[2]) {
        accumulators<GROUPS> carries = {};
        if (__builtin_expect(held.low_limbs == IN_SCRATCH, 0)) {
            const char *operands = held.source(args, ctx, pass, fresh_lane_index());
            carries = find_carries<TYPE>(args, sources, operands, held);
        }
        dequantizer<TYPE> halves[2] = {sources[0], sources[1]};
        accumulators<GROUPS> values = mma_k_block(halves, held, args.k >> 31, carries);
        uneven_rows<TYPE>(halves).template add_to<GROUPS * 4>(
            args, ctx, {pass.k_block, pass.first, pass.count, false},
            [&](int half) INLINED { return sources[half].k_block; }, &values.of[0][0]);
        return values;
    }

    template <int TYPE> METHOD accumulators<GROUPS> consume_k_block() {
        using format = k_block_format<TYPE>;
        const int lane = fresh_lane_index();
        const int pitch = args.gemv.memory.pitch;
        uint32_t rows[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            rows[half] = stage + warp * format::BYTES + (half * HALF_ROWS + lane / ROW_LANES) * pitch +
                         (format::IS_ALIGNED ? 0 : offset >> 8 * half & 15);
        }
        if (format::ELEMENTS < LS_K_BLOCK && __builtin_expect(pass.k_block == layout.short_k_block, 0)) {
            clear_tails(rows, args.k % LS_K_BLOCK / format::ELEMENTS * ls_block_bytes(TYPE), format::BYTES);
        }
        const char *codebook = stage_pointer(stages + args.gemv.memory.codebook_at);
        const fragment_source sources[2] = {{stage_pointer(rows[0]), lane % ROW_LANES, codebook},
                                            {stage_pointer(rows[1]), lane % ROW_LANES, codebook}};
        if constexpr (IN_BYTES) {
            accumulators<1> values;
            bytes.multiply_k_block(type_tag<TYPE>(), sources, held.low_limbs, held.group_sums[0], values.of[0]);
            return values;
        } else {
            return multiply_in_f16<TYPE>(sources);
        }
    }

    /* Consumes stages for as long as they have this type. Returns false at the end of the pass. */
    template <int TYPE> METHOD bool consume_stages() {
#pragma unroll 1
        do {
            accumulators<GROUPS> values = {};
            if (pass.k_block < layout.k_blocks) {
                values = consume_k_block<TYPE>();
            }
            mbarrier_arrive_if(true, pipeline.empty());
            pipeline.advance();
            hand_over(values);
            if (info.z != gemv_pass::SAME) {
                return false;
            }
            wait_stage();
        } while (IN_BYTES || info.x == TYPE);
        return true;
    }

    METHOD void take_activations(float factor) {
        const gemv_pass own = {pass.first, pass.k_block < layout.k_blocks ? pass.count : 0, pass.k_block};
        if constexpr (MAY_CONVERT) {
            uint4 limbs[2] = {};
            if (args.gemv.converts) {
                own_conversion{args, layout, warp}.convert<SUMS>(pass, factor, held, limbs);
            } else if (IN_BYTES) {
                held.template load_lone<SUMS>(args, ctx, own, limbs);
            }
            if constexpr (IN_BYTES) {
                bytes.take<TYPE_GROUP == ls_type_group_of(LS_PQ2_0)>(args.parts[0].type, limbs, held.low_limbs);
                return;
            }
            if (args.gemv.converts) {
                held.spread(limbs, reinterpret_cast<converted_fragment *>(own_memory()));
                return;
            }
        }
        held.template load<SUMS>(args, ctx, own);
    }

    METHOD void run() {
        const bool normalises = MAY_CONVERT && args.gemv.converts && args.activations.normalise;
        if (normalises) {
            own_conversion{args, layout, warp}.prefetch_gain();
        }
        if (args.dispatch == LS_SORTED) {
            pdl_wait(ctx);
        }
        gemv_schedule schedule{args, ctx, layout};
        schedule.start();
        const ls_expert_tile first = schedule.next().expert_tile;
        pdl_wait(ctx);
        const float factor = normalises ? own_conversion{args, layout, warp}.measure(shared.squares) : 1.0F;
#pragma unroll 1
        for (pass = {first.first, first.count, warp}; pass.count != gemv_pass::NONE;
             pass = {info.y, info.z, info.w + warp}) {
            take_activations(factor);
            wait_stage();
#pragma unroll 1
            for (bool goes_on = true; goes_on;) {
                with_weight_type<TYPE_GROUP>(info.x, [&](auto tag) INLINED {
                    if constexpr (!IN_BYTES || ls_has_byte_product(tag.value)) {
                        goes_on = consume_stages<tag.value>();
                    }
                });
            }
        }
    }
};

#endif
