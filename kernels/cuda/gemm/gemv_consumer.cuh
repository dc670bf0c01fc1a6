/* The GEMV's consumer warps. Each multiplies one K block of every stage, and hands its values to the epilogue warp. */
#ifndef LS_CUDA_GEMM_GEMV_CONSUMER_CUH
#define LS_CUDA_GEMM_GEMV_CONSUMER_CUH

#include "kernels/cuda/gemm/gemv_shared.cuh"

constexpr int MMA_PAIRS = QUARTERS * QUARTER_MMAS / 2;

/* One lane's activations, double-buffered in two banks of 16 registers. Waiting for one of these loads waits for all,
 * so a bank's loads start just after the other bank's have landed. */
template <int GROUPS> struct activation_queue {
    static constexpr int BANK = MMA_PAIRS / GROUPS / 2;

    struct source {
        const char *pairs; /* the first pair of MMAs */
        int slot, k_block;
        int count; /* tokens in the expert tile; 0 loads nothing */

        METHOD bool has(int group) const {
            return gemv_loads::is_wanted(token_of_lane(group, lane_index()), count);
        }

        METHOD const char *pair(int group, int j) const {
            return pairs + (group * GROUP_TOKENS * LS_OPERAND_BYTES + j * PAIR_BYTES);
        }
    };

    const ls_matmul_args &args;
    const kernel_context &ctx;
    source k_blocks[2] = {}; /* the K block under way, and the next */
    uint4 pairs[2 * BANK][GROUPS] = {};
    uint32_t group_sums[4] = {}; /* the high and the low limbs of each group of tokens */
    float next_scale = 0.0F;     /* of this lane's token in group lane % 4 */

    METHOD void announce(int first_slot, int count, int k_block) {
        const int slot = first_slot + token_of_lane(0, lane_index());
        k_blocks[0] = k_blocks[1];
        k_blocks[1] = {ctx.scratch + operands_at(args, k_block, slot, lane_index()), first_slot, k_block, count};
    }

    METHOD void announce_following() {
        k_blocks[0] = k_blocks[1];
        k_blocks[1].pairs += k_block_at(args, LS_GEMV_BLOCKS);
        k_blocks[1].k_block += LS_GEMV_BLOCKS;
    }

    /* Prefetches the four pairs after the next K block's first bank to L1. */
    METHOD void touch_rest() const {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            if (k_blocks[1].has(group)) {
                prefetch_l1(k_blocks[1].pair(group, BANK + lane_index() % ROW_LANES));
            }
        }
    }

    /* Starts to load the group sums of the current K block. With two groups there are no registers for them yet, so they
     * go through shared memory. Lane l then takes the vec16 that it names to ldmatrix, at `row`. */
    METHOD void fetch_sums(uint32_t row) {
        const source &from = k_blocks[0];
        const auto sums_of = [&](int token, int limb) {
            return ctx.scratch + header_layout{args}.sums_at(from.k_block, from.slot + token, limb);
        };
        if constexpr (GROUPS == 1) {
#pragma unroll
            for (int limb = 0; limb < 2; limb++) {
                group_sums[limb] =
                    load_if(from.has(0), reinterpret_cast<const int32_t *>(sums_of(0, limb)) + lane_index(), 0);
            }
        } else {
            const int token = lane_index() / 16 * GROUP_TOKENS + lane_index() % GROUP_TOKENS;
            if (gemv_loads::is_wanted(token, from.count)) {
                cp_async(row, sums_of(token, lane_index() / 8 % 2));
            }
            cp_async_commit();
        }
    }

    METHOD void wait_sums(uint32_t row) {
        if constexpr (GROUPS > 1) {
            cp_async_wait<0>();
            __syncwarp();
            ldmatrix(group_sums, row);
        }
    }

    /* Waits for the bank that starts at pair `first`. `zero` must be a zero that the compiler cannot know. */
    METHOD void wait(int first, uint32_t zero) const {
        uint32_t any = 0;
#pragma unroll
        for (int i = 0; i < BANK * GROUPS; i++) {
            any |= pairs[first % (2 * BANK) + i / GROUPS][i % GROUPS].x;
        }
        scheduling_barrier(any & zero);
    }

    /* Loads the bank that starts at pair `first` of the current K block. After the last comes the first bank of the
     * next K block, with its scales. */
    METHOD void load(int first) {
        const header_layout headers{args};
        const source &from = k_blocks[first / MMA_PAIRS];
        if (first == MMA_PAIRS) {
            const int group = lane_index() % ROW_LANES;
            const auto *scales =
                reinterpret_cast<const float *>(ctx.scratch + headers.scale_at(from.k_block, from.slot));
            next_scale = load_if(group < GROUPS && from.has(group), scales + token_of_lane(group, lane_index()), 0.0F);
        }
#pragma unroll
        for (int j = first; j < first + BANK; j++) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                load_if(from.has(group), from.pair(group, j % MMA_PAIRS), pairs[j % (2 * BANK)][group]);
            }
        }
    }
};

template <int GROUPS>
DEVICE void mma_quarter(float (&acc)[GROUPS][4], const uint32_t (&a)[QUARTER_MMAS][4], const uint4 (*pairs)[GROUPS]) {
#pragma unroll
    for (int s = 0; s < QUARTER_MMAS; s++) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const uint4 &pair = pairs[s / 2][group];
            mma(acc[group], a[s], s % 2 ? pair.z : pair.x, s % 2 ? pair.w : pair.y);
        }
    }
}

/* Adds one limb of the weights times one limb of the activations, for the tokens whose block is refined. */
template <int TYPE, bool LOW_WEIGHTS, int GROUPS, typename Source>
DEVICE void mma_refined(const fragment_source (&rows)[2], Source activations, int64_t limbs_at,
                        const float (&scales)[GROUPS], uint32_t zero, float (&acc)[GROUPS][4]) {
    dequantizer<TYPE> halves[2] = {rows[0], rows[1]};
#pragma unroll
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        uint4 pairs[2][GROUPS] = {};
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            load_if(is_refined(scales[i / 2]), activations.pair(i / 2, quarter * 2 + i % 2) + limbs_at,
                    pairs[i % 2][i / 2]);
        }
        uint32_t a[QUARTER_MMAS][4];
        fetch_quarter(halves, quarter);
        dequantize_quarter<LOW_WEIGHTS>(halves, quarter, a);
        mma_quarter(acc, a, pairs);
        scheduling_barrier(zero); /* or ptxas would spill the main loop's registers to overlap the quarters */
    }
}

template <int GROUPS> struct accumulators { float of[GROUPS][4]; };

/* Finds what the low limbs carry into the accumulators. */
template <int TYPE, int GROUPS>
DEVICE void find_carries(const fragment_source (&rows)[2], const activation_queue<GROUPS> &queue, float scale,
                         float (&acc)[GROUPS][4]) {
    const ls_matmul_args &args = queue.args;
    float scales[GROUPS];
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        scales[group] = __shfl_sync(ALL_LANES, scale, group, ROW_LANES);
    }
    mma_refined<TYPE, false>(rows, queue.k_blocks[0], args.low_limbs_at, scales, args.k >> 31, acc);
    if constexpr (ls_rule_of(TYPE) == LS_FLOAT_RULE) {
        mma_refined<TYPE, true>(rows, queue.k_blocks[0], 0, scales, args.k >> 31, acc);
    }
#pragma unroll
    for (int i = 0; i < GROUPS * 4; i++) {
        acc[i / 4][i % 4] = carry_of(acc[i / 4][i % 4], scale_of_accumulator(scales[i / 4], i));
    }
}

/* Turns the carries in `acc` into the values of the K block. */
template <int TYPE, int GROUPS>
DEVICE void mma_k_block(dequantizer<TYPE> (&halves)[2], activation_queue<GROUPS> &queue, uint32_t sums_row,
                        uint32_t zero, float (&acc)[GROUPS][4]) {
    constexpr int BANK = activation_queue<GROUPS>::BANK;
    constexpr bool MINIMUMS = ls_has_minimums(TYPE);
    fetch_quarter(halves, 0);
    queue.load(BANK);
    if constexpr (MINIMUMS) {
        queue.fetch_sums(sums_row);
    }
#pragma unroll
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        if (quarter && quarter * 2 % BANK == 0) {
            queue.wait(quarter * 2, zero);
            queue.load(quarter * 2 + BANK);
        }
        uint32_t a[QUARTER_MMAS][4];
        dequantize_quarter(halves, quarter, a);
        if (quarter + 1 < QUARTERS) {
            fetch_quarter(halves, quarter + 1);
        }
        mma_quarter(acc, a, queue.pairs + quarter * 2 % (2 * BANK));
    }
    if constexpr (MINIMUMS) {
        queue.wait_sums(sums_row);
        if constexpr (GROUPS > 1) { /* reading the heads again is cheaper than spilling them */
            for (dequantizer<TYPE> &half : halves) {
                half.fetch(0);
                half.unpack_head();
            }
        }
    }
    const k_block_units<MINIMUMS> units(halves);
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        float minimums[4] = {};
        if constexpr (MINIMUMS) {
            mma(minimums, units.minimums, queue.group_sums[2 * group], queue.group_sums[2 * group + 1]);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            acc[group][i] = units.value(i, acc[group][i], minimums[i]);
        }
    }
}

/* Zeroes the bytes past the end of a row. They would otherwise count toward the block's largest scale. */
static __device__ __noinline__ void clear_tail(uint32_t row, int first, int end) {
    for (int at = first + lane_index() % ROW_LANES; at < end; at += ROW_LANES) {
        *shared_pointer<char>(row + at) = 0;
    }
    fence_async_proxy(); /* TMA writes here next */
    __syncwarp();
}

/* It first warms the instruction cache, with `real` at 0. Every row then points at memory that only this warp
 * writes. */
template <int GROUPS> struct gemv_consumer {
    static constexpr int HANDOVERS = gemv_shared<GROUPS>::HANDOVERS;

    const ls_matmul_args &args;
    const kernel_context &ctx;
    const gemv_layout &layout;
    gemv_shared<GROUPS> &shared;
    uint32_t stages;
    int warp;
    int4 info; /* the first four words of a stage_info */
    pipeline_state<MOST_STAGES> pipeline{shared.weights, args.memory.stages};
    pipeline_state<HANDOVERS> handover{shared.handover, HANDOVERS};
    uint32_t stage = shared_address(shared.values[warp]);
    uint32_t offset = 0;
    int real = opaque(0);
    int k_block = warp;
    activation_queue<GROUPS> queue{args, ctx};
    static_assert(sizeof shared.values[0] >= ls_k_block_bytes(LS_F32), "it holds a K block of any type");

    METHOD void wait_stage() {
        pipeline.wait_full();
        stage = stages + pipeline.stage * args.memory.stage_bytes;
        info = *reinterpret_cast<const int4 *>(&shared.infos[pipeline.stage]);
        offset = *reinterpret_cast<const uint16_t *>(shared.infos[pipeline.stage].offset[lane_index() / ROW_LANES]);
    }

    METHOD void hand_over(const accumulators<GROUPS> &values) {
        handover.wait_empty();
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const float *four = values.of[group];
            shared.values[warp][handover.stage][group][lane_index()] = {four[0], four[1], four[2], four[3]};
        }
        mbarrier_arrive_if(true, handover.full());
        handover.advance();
    }

    template <int TYPE> METHOD accumulators<GROUPS> consume_k_block() {
        using format = k_block_format<TYPE>;
        const uint32_t row_at = real * (opaque(lane_index()) / ROW_LANES * STAGE_PITCH<TYPE> + warp * format::BYTES);
        k_block + LS_GEMV_BLOCKS < layout.k_blocks ? queue.announce_following() : queue.announce(info.y, info.z, warp);
        uint32_t rows[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            rows[half] = stage + row_at + real * half * HALF_ROWS * STAGE_PITCH<TYPE> +
                         (format::IS_ALIGNED ? 0 : offset >> 8 * half & 15);
        }
        if (format::ELEMENTS < LS_K_BLOCK && k_block == layout.short_k_block && real) {
            const int bytes = args.k % LS_K_BLOCK / format::ELEMENTS * ls_block_bytes(TYPE);
            clear_tail(rows[0], bytes, format::BYTES);
            clear_tail(rows[1], bytes, format::BYTES);
        }
        const char *codebook = shared_pointer<char>(stages + args.memory.codebook_at);
        const fragment_source sources[2] = {{shared_pointer<char>(rows[0]), lane_index() % ROW_LANES, codebook},
                                            {shared_pointer<char>(rows[1]), lane_index() % ROW_LANES, codebook}};
        const float scale = queue.next_scale;
        if (lane_index() % ROW_LANES < GROUPS) {
            shared.scales[warp][handover.stage][handover.phase][lane_index() % ROW_LANES][lane_index() / ROW_LANES] =
                scale;
        }
        accumulators<GROUPS> acc = {};
        if (__builtin_expect(__any_sync(ALL_LANES, is_refined(scale)), 0)) {
            find_carries<TYPE>(sources, queue, scale, acc.of);
            /* Loading the first bank again leaves its registers free until here. */
            memset(queue.pairs, 0, sizeof queue.pairs);
            queue.load(0);
        }
        dequantizer<TYPE> halves[2] = {sources[0], sources[1]};
        mma_k_block(halves, queue, shared_address(&shared.group_sums[warp][lane_index() % (16 * GROUPS)]), args.k >> 31,
                    acc.of);
        return acc;
    }

    /* Consumes stages for as long as they have this type, or warms the icache once. Returns false after the last
     * tile. */
    template <int TYPE> METHOD bool consume_stages() {
#pragma unroll 1
        do {
            accumulators<GROUPS> values = {};
            if (k_block < layout.k_blocks) {
                values = consume_k_block<TYPE>();
            }
            if (!real) {
                break;
            }
            mbarrier_arrive_if(true, pipeline.empty());
            pipeline.advance();
            hand_over(values);
            k_block += LS_GEMV_BLOCKS;
            if (k_block - warp >= layout.k_blocks) {
                if (info.z == 0) {
                    return false;
                }
                k_block = warp;
            }
            wait_stage();
        } while (info.x == TYPE);
        return true;
    }

    template <int TYPE_GROUP> METHOD void run() {
#pragma unroll 1
        for (bool goes_on = true; goes_on;) {
            with_weight_type<TYPE_GROUP>(info.x, [&](auto tag) INLINED { goes_on = consume_stages<tag.value>(); });
            if (!real) {
                __syncwarp(); /* the memory that it has just read is written next */
                pdl_wait(ctx);
                const ls_expert_tile expert_tile = gemv_tile(args, ctx, layout, blockIdx.x, true).expert_tile;
                queue.announce(expert_tile.first, expert_tile.count, warp);
                queue.load(MMA_PAIRS);
                queue.touch_rest();
                if (expert_tile.count == 0) {
                    return;
                }
                real = 1;
                wait_stage();
            }
        }
    }
};

#endif
