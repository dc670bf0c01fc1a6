/* The GEMV's consumer warps. Each dequantizes and accumulates one K slice. */
#ifndef LS_CUDA_GEMM_GEMV_CONSUMER_CUH
#define LS_CUDA_GEMM_GEMV_CONSUMER_CUH

#include "kernels/cuda/gemm/gemv_shared.cuh"

constexpr int MMA_PAIRS = LS_K_BLOCK / LS_MMA_K / 2;

/* One lane's activations, double-buffered in two banks of 16 registers. Waiting for one of these loads waits for all,
 * so a bank's loads start just after the other bank's have landed. */
template <int GROUPS> struct activation_queue {
    static constexpr int BANK = MMA_PAIRS / GROUPS / 2;

    struct source {
        const char *pairs[2]; /* the even and the odd pairs of MMAs */
        int count;            /* tokens in the expert tile; 0 loads nothing */
    };

    source k_blocks[2] = {}; /* the K block under way, and the next */
    uint4 pairs[2 * BANK][GROUPS] = {};

    METHOD void announce(const ls_matmul_args &args, const kernel_context &ctx, int first_slot, int count,
                         int k_block) {
        const int slot = first_slot + token_of_lane(0, lane_index());
        const char *operands = ctx.scratch + operands_at(args, k_block, slot);
        k_blocks[0] = k_blocks[1];
        k_blocks[1] = {{operands + pair_at(slot, 0, lane_index()), operands + pair_at(slot, 1, lane_index())}, count};
    }

    METHOD void announce_following(const ls_matmul_args &args) {
        k_blocks[0] = k_blocks[1];
        for (const char *&pair : k_blocks[1].pairs) {
            pair += operands_at(args, LS_K_SLICES, 0);
        }
    }

    /* Prefetches the next K block to L1, apart from its first bank. */
    METHOD void touch_rest() const {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            if (gemv_loads::is_wanted(token_of_lane(group, lane_index()), k_blocks[1].count)) {
                prefetch_l1(k_blocks[1].pairs[0] + group * GROUP_TOKENS * SLOT_BYTES +
                            pair_at(0, lane_index() % ROW_LANES * 2, 0));
            }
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

    /* Loads the bank that starts at pair `first` of the current K block. Higher numbers go on into the next K block. */
    METHOD void load(int first) {
#pragma unroll
        for (int j = first; j < first + BANK; j++) {
            const source &from = k_blocks[j / MMA_PAIRS];
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                load_if(gemv_loads::is_wanted(token_of_lane(group, lane_index()), from.count),
                        from.pairs[j % 2] + (group * GROUP_TOKENS * SLOT_BYTES + pair_at(0, j % MMA_PAIRS & ~1, 0)),
                        pairs[j % (2 * BANK)][group]);
            }
        }
    }
};

template <int TYPE, int GROUPS>
DEVICE void mma_k_block(dequantizer<TYPE> (&halves)[2], activation_queue<GROUPS> &queue, uint32_t zero,
                        float (&acc)[GROUPS][4]) {
    constexpr int BANK = activation_queue<GROUPS>::BANK;
    fetch_quarter(halves, 0);
    queue.load(BANK);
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
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const uint4 &pair = queue.pairs[(quarter * 2 + s / 2) % (2 * BANK)][group];
                mma<TYPE == LS_BF16>(acc[group], a[s], s % 2 ? pair.z : pair.x, s % 2 ? pair.w : pair.y);
            }
        }
    }
}

/* Zeroes the bytes past the end of a row. They meet zero activations, but they must not dequantize to NaN. */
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
    const ls_matmul_args &args;
    const kernel_context &ctx;
    const gemv_layout &layout;
    gemv_shared<GROUPS> &shared;
    uint32_t stages;
    int k_slice;
    int4 info; /* the first four words of a stage_info */
    pipeline_state<MOST_STAGES> pipeline{shared.weights, args.memory.stages};
    pipeline_state<1> handover{shared.handover, 1};
    uint32_t stage = shared_address(shared.k_slices[k_slice]);
    uint32_t offset = 0;
    int real = opaque(0);
    int k_block = k_slice;
    activation_queue<GROUPS> queue = {};
    float acc[GROUPS][4] = {};
    static_assert(sizeof shared.k_slices[0] >= 2 * LS_K_BLOCK, "it holds a K block of any type");

    METHOD void wait_stage() {
        pipeline.wait_full();
        stage = stages + pipeline.stage * args.memory.stage_bytes;
        info = *reinterpret_cast<const int4 *>(&shared.infos[pipeline.stage]);
        offset = *reinterpret_cast<const uint16_t *>(shared.infos[pipeline.stage].offset[lane_index() / ROW_LANES]);
    }

    METHOD void begin_tile() {
        memset(acc, 0, sizeof acc);
        k_block = k_slice;
    }

    METHOD void hand_over() {
        handover.wait_empty();
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            shared.k_slices[k_slice][group][lane_index()] = {acc[group][0], acc[group][1], acc[group][2],
                                                             acc[group][3]};
        }
        mbarrier_arrive_if(true, handover.full());
        handover.advance();
    }

    /* `row_at` is where this lane's first row has its K block in a stage. */
    template <int TYPE> METHOD void consume_k_block(uint32_t row_at) {
        using format = k_block_format<TYPE>;
        k_block + LS_K_SLICES < layout.k_blocks ? queue.announce_following(args)
                                                : queue.announce(args, ctx, info.y, info.z, k_slice);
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
        dequantizer<TYPE> halves[2] = {
            fragment_source{shared_pointer<char>(rows[0]), lane_index() % ROW_LANES, codebook},
            fragment_source{shared_pointer<char>(rows[1]), lane_index() % ROW_LANES, codebook}};
        mma_k_block(halves, queue, args.k >> 31, acc);
    }

    /* Consumes stages for as long as they have this type, or warms the icache once. Returns false after the last
     * tile. */
    template <int TYPE> METHOD bool consume_stages() {
        const uint32_t row_at = opaque(
            real * (opaque(lane_index() / ROW_LANES) * STAGE_PITCH<TYPE> + k_slice * k_block_format<TYPE>::BYTES));
#pragma unroll 1
        do {
            if (k_block < layout.k_blocks) {
                consume_k_block<TYPE>(row_at);
            }
            if (!real) {
                break;
            }
            mbarrier_arrive_if(true, pipeline.empty());
            pipeline.advance();
            k_block += LS_K_SLICES;
            if (k_block - k_slice >= layout.k_blocks) {
                hand_over();
                if (info.z == 0) {
                    return false;
                }
                begin_tile();
            }
            wait_stage();
        } while (info.x == TYPE);
        return true;
    }

    template <int TYPE_GROUP> METHOD void run() {
#pragma unroll 1
        for (bool goes_on = true; goes_on;) {
            with_weight_type<TYPE_GROUP>(info.x, [&](auto tag) { goes_on = consume_stages<tag.value>(); });
            if (!real) {
                __syncwarp(); /* the memory that it has just read is written next */
                pdl_wait(ctx);
                const ls_expert_tile expert_tile = gemv_tile(args, ctx, layout, blockIdx.x, true).expert_tile;
                queue.announce(args, ctx, expert_tile.first, expert_tile.count, k_slice);
                queue.load(MMA_PAIRS);
                queue.touch_rest();
                if (expert_tile.count == 0) {
                    return;
                }
                real = 1;
                begin_tile();
                wait_stage();
            }
        }
    }
};

#endif
