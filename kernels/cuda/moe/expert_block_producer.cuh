/* The producer warps of the expert block's kernel. Each has one stage. It loads the weights, and once the consumers
 * have multiplied them, adds their values in the order of kernels/numerics/matmul.h and stores the results. */
#ifndef LS_CUDA_MOE_EXPERT_BLOCK_PRODUCER_CUH
#define LS_CUDA_MOE_EXPERT_BLOCK_PRODUCER_CUH

#include "kernels/cuda/moe/expert_block_shared.cuh"

struct expert_producer {
    const ls_expert_block_args &args;
    const kernel_context &ctx;
    expert_shared &shared;
    int warp;
    bool real; /* a first pass without it only warms the instruction cache */
    char *stage = expert_stages + warp * args.memory.stage_bytes;
    uint32_t full = shared_address(&shared.pipeline.full[warp]);
    int loaded = 0; /* stages that this warp has loaded */

    /* Copies `pieces` of `size` bytes that follow each other in memory, to places `pitch` apart. */
    METHOD void copy(uint32_t to, const char *from, int pieces, int size, int pitch) const {
        if constexpr (HAS_TMA) {
            if (args.loader == LS_TMA) {
                if (elect_one()) {
#pragma unroll 1
                    for (int i = 0; i < pieces; i++) {
                        tma_load_evict_first(to + i * pitch, from + i * size, size, full);
                    }
                }
                __syncwarp();
                return;
            }
        }
#pragma unroll 1
        for (int i = 0; i < pieces; i++) {
#pragma unroll 1
            for (int first = 0; first < size; first += WARP * LS_VEC16) {
                const int at = first + lane_index() * LS_VEC16;
                cp_async_if(at < size, to + i * pitch + at, from + i * size + at);
            }
        }
        __syncwarp();
    }

    /* Waits at the barrier of the stage that is `back` before this warp's next, if there is one. */
    METHOD void wait_for_earlier(const uint64_t *barriers, int back) const {
        const bool wraps = warp < back;
        if (loaded >= wraps) {
            mbarrier_wait(shared_address(barriers + (warp - back + (wraps ? args.memory.stages : 0))),
                          (loaded - wraps) & 1);
        }
    }

    /* Each lane arrives twice: for its reads of the stage's last values, and for its copies. */
    METHOD void load(const ls_expert_product &product, int expert, int first_tile, int tiles) {
        const int rows = tiles * HALF_ROWS;
        const int64_t at = (static_cast<int64_t>(expert) * product.rows + first_tile * HALF_ROWS) * product.row_bytes;
        const char *second = ls_is_down(&product)
                                 ? product.weights[0] + static_cast<int64_t>(product.rows / 2) * product.row_bytes
                                 : product.weights[1];
        const bool uses_tma = HAS_TMA && args.loader == LS_TMA;
        const bool is_packed = product.pitch == product.row_bytes;
        const int pieces = is_packed ? 1 : rows;
        /* Stages are loaded in order, and few at a time. If they came all together the consumers could not start, and
         * a queue at memory would delay every small load. */
        if (real) {
            wait_for_earlier(shared.barriers + ISSUED, 1);
            wait_for_earlier(shared.pipeline.full, args.memory.flying);
        }
        if constexpr (HAS_TMA) {
            if (uses_tma && real) {
                mbarrier_expect_tx(full, 2 * rows * product.row_bytes / WARP);
            }
        }
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            copy(shared_address(stage) + half * product.stage_tiles * HALF_ROWS * product.pitch,
                 (half ? second : product.weights[0]) + at, real ? pieces : 0,
                 (is_packed ? rows : 1) * product.row_bytes, product.pitch);
        }
        if (!uses_tma && real) {
            cp_async_mbarrier_arrive(full);
        }
        mbarrier_arrive_if(real, full);
        mbarrier_arrive_if(real, shared.barrier(ISSUED + warp));
        loaded += real;
    }

    /* A lane has one row of each half, and one column. */
    METHOD float2 add_k_blocks(const char *values, int k_blocks) const {
        constexpr int TURN = 4;
        static_assert(LS_SLICE_BLOCKS % TURN == 0, "a K slice is whole turns");
        float2 total = {};
        float2 slice = {};
#pragma unroll 1
        for (int first = 0; first == 0 || first < k_blocks; first += TURN) {
#pragma unroll
            for (int i = 0; i < TURN; i++) {
                const char *block = values + (first + i) * LS_EXPERT_VALUE_BYTES;
                if (first + i < k_blocks) {
                    const float2 value = reinterpret_cast<const float2 *>(block)[lane_index()];
                    const float scale = reinterpret_cast<const float *>(block + SCALES_AT)[lane_index() % WIDTH];
                    slice = {fmaf(value.x, fabsf(scale), slice.x), fmaf(value.y, fabsf(scale), slice.y)};
                }
            }
            if ((first + TURN) % LS_SLICE_BLOCKS == 0 || first + TURN >= k_blocks) {
                total = {total.x + slice.x, total.y + slice.y};
                slice = {};
            }
        }
        return {ls_scaled_sum(total.x, 1.0F), ls_scaled_sum(total.y, 1.0F)};
    }

    /* No NaN needs replacing, since a GPU's own NaN is the canonical one. */
    METHOD void finish(const ls_expert_product &product, const expert_columns &of, int first_tile, int tiles) {
        const int k_blocks = ls_matmul_k_blocks(product.k);
        const bool is_down = ls_is_down(&product);
        const bool has_column = lane_index() % WIDTH < of.count;
        float *results = (is_down ? product.dst : reinterpret_cast<float *>(ctx.scratch + product.hidden_at)) +
                         nth_byte(of.columns, lane_index() % WIDTH) * product.rows;
#pragma unroll 1
        for (int tile = 0; tile < tiles; tile++) {
            const int row = (first_tile + tile) * HALF_ROWS + lane_index() / WIDTH;
            const int bias_at = of.expert * product.rows + row;
            const float gate_bias = load_if(real && product.biases[0], product.biases[0] + bias_at, 0.0F);
            const float up_bias = load_if(real && product.biases[0], product.biases[1] + bias_at, 0.0F);
            if (real) {
                mbarrier_wait(shared_address(&shared.pipeline.empty[warp]), (loaded - 1) & 1);
            }
            const float2 sums = add_k_blocks(stage + args.memory.values_at + tile * k_blocks * LS_EXPERT_VALUE_BYTES,
                                             real ? k_blocks : 0);
            float result = sums.x;
            if (product.biases[0]) {
                result = ls_limited_unit(sums.x + gate_bias, sums.y + up_bias, product.steepness, product.limit);
            } else if (!is_down) {
                result = ls_gate(product.gate, sums.x) * sums.y;
            }
            publish_if(real && has_column, results + row, result);
            store_if(real && has_column && is_down, results + row + product.rows / 2, sums.y);
        }
    }

    /* Stages are numbered through all the runs of all the products, and go to the producers in turn. */
    METHOD void take_products() {
        int next = real ? warp : 0; /* this warp's next stage, counted from the first of the run */
#pragma unroll 1
        for (int number = 0; number < args.product_count; number++) {
            const ls_expert_product &product = args.products[number];
#pragma unroll 1
            for (tile_span span = real ? shared.spans[number] : tile_span{0, 0, product.is_shared ? 0 : 1};
                 span.count;) {
                const tile_span run = take_run(product, span);
                const expert_columns of = real ? shared.expert_tiles[run.expert_tile] : expert_columns{};
#pragma unroll 1
                for (int done = 0; done < run.count; done += product.stage_tiles, next--) {
                    if (next == 0) {
                        const int tiles = min(run.count - done, product.stage_tiles);
                        load(product, of.expert, run.first + done, tiles);
                        finish(product, of, run.first + done, tiles);
                        next = args.memory.stages;
                    }
                }
            }
        }
    }

    METHOD void run() {
#pragma unroll 1
        for (;; real = true) {
            if (real) {
                pdl_wait(ctx);
                wait_for_work(shared);
            }
            take_products();
            if (real) {
                return;
            }
        }
    }
};

#endif
