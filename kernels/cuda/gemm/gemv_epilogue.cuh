/* The GEMV's epilogue warp. It adds the consumers' values in the order of kernels/numerics/matmul.h, and stores. */
#ifndef LS_CUDA_GEMM_GEMV_EPILOGUE_CUH
#define LS_CUDA_GEMM_GEMV_EPILOGUE_CUH

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/gemv_shared.cuh"

/* It first warms the instruction cache, with `real` false. */
template <int TOKENS> struct gemv_epilogue {
    static constexpr int GROUPS = groups_of(TOKENS), HANDOVERS = gemv_shared<TOKENS>::HANDOVERS;
    using sums = float[GROUPS * 4];

    const ls_matmul_args &args;
    const kernel_context &ctx;
    const gemv_layout &layout;
    gemv_shared<TOKENS> &shared;
    char *totals;
    pipeline_state<HANDOVERS> handover{shared.handover, HANDOVERS};
    bool real = opaque(false);

    /* A block with fewer consumers adds zeros for the rest. */
    METHOD void clear_absent_consumers() {
#pragma unroll 1
        for (int warp = args.gemv.memory.consumers; warp < MOST_CONSUMERS; warp++) {
#pragma unroll
            for (int i = 0; i < HANDOVERS * GROUPS; i++) {
                shared.values[warp][i / GROUPS][i % GROUPS][lane_index() / shared.APART] = {};
                if (lane_index() < GROUP_TOKENS) {
                    shared.scales[warp][i / GROUPS][i % GROUPS][lane_index()] = 0.0F;
                }
            }
        }
        __syncwarp();
    }

    /* Between passes, tile i of a run keeps its total here, and behind it the sum of an unfinished K slice. */
    METHOD float4 *kept(int i, int which) const {
        return reinterpret_cast<float4 *>(totals + i * args.gemv.memory.tile_bytes) + which * GROUPS * WARP +
               lane_index();
    }

    static METHOD void recall(bool exists, const float4 *from, sums &to) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const float4 four = exists ? from[group * WARP] : float4{};
            memcpy(to + group * 4, &four, sizeof four);
        }
    }

    static METHOD void keep(const sums &from, float4 *to) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            to[group * WARP] = {from[group * 4], from[group * 4 + 1], from[group * 4 + 2], from[group * 4 + 3]};
        }
    }

    /* Adds a stage to its K slice, and gives that and the total with it. */
    METHOD void add_stage(int i, int k_block, sums &slice, sums &total) {
        recall(k_block >= LS_SLICE_BLOCKS, kept(i, 0), total);
        recall(k_block % LS_SLICE_BLOCKS != 0, kept(i, 1), slice);
        handover.wait_full();
#pragma unroll
        for (int n = 0; n < MOST_CONSUMERS * GROUPS; n++) {
            const int warp = n / GROUPS;
            const float4 values = shared.values[warp][handover.stage][n % GROUPS][lane_index() / shared.APART];
            const float2 scales =
                reinterpret_cast<const float2 *>(shared.scales[warp][handover.stage][n % GROUPS])[lane_index() % 4];
            float *four = slice + n % GROUPS * 4;
            four[0] = fmaf(values.x, fabsf(scales.x), four[0]);
            four[1] = fmaf(values.y, fabsf(scales.y), four[1]);
            four[2] = fmaf(values.z, fabsf(scales.x), four[2]);
            four[3] = fmaf(values.w, fabsf(scales.y), four[3]);
        }
        mbarrier_arrive_if(true, handover.empty());
        handover.advance();
#pragma unroll
        for (int n = 0; n < GROUPS * 4; n++) {
            total[n] += slice[n];
        }
    }

    /* Without a conversion kernel, nothing else has looked at a column's id. One out of range fails the graph. */
    METHOD float own_factor(const gemv_run &run) const {
        if (!real || !args.gemv.converts || args.dispatch == LS_DENSE) {
            return 1.0F;
        }
        const ls_id_kind kind = ls_kind_of_id(&args.experts, run.load_expert(args, ctx));
        if (kind == LS_ID_OUT_OF_RANGE) {
            ctx.trace->bad_index = ctx.tag;
        }
        return ls_column_factor(kind);
    }

    METHOD void finish_run(const gemv_run &run) {
        const int consumers = args.gemv.memory.consumers;
        const float factor = own_factor(run);
        sums slice;
        sums total = {};
        int k_block = 0;
#pragma unroll 1
        for (; real && k_block + consumers < layout.k_blocks; k_block += consumers) {
#pragma unroll 1
            for (int i = 0; i < run.tiles; i++) {
                add_stage(i, k_block, slice, total);
                (k_block + consumers) % LS_SLICE_BLOCKS ? keep(slice, kept(i, 1)) : keep(total, kept(i, 0));
            }
        }
#pragma unroll 1
        for (int i = 0; i < run.tiles; i++) {
            const warp_tile rows(args, layout.tiles, run.first_tile + i * layout.tile_step, WARP_TILE_ROWS, 0);
            epilogue<GROUPS * 4> results(args, ctx, rows, run.expert_tile.first, run.expert_tile.count);
            results.routed &= !args.gemv.converts;
            auto inputs = results.load();
            inputs.factors[0] = args.gemv.converts ? factor : inputs.factors[0];
            if (real) {
                add_stage(i, k_block, slice, total);
            }
            results.store(args.gate, total, inputs);
        }
    }

    METHOD void run() {
        clear_absent_consumers();
        gemv_schedule schedule{args, ctx, layout};
#pragma unroll 1
        for (gemv_run run = {0, 1, {}}; run.tiles; run = schedule.next()) {
            finish_run(run);
            if (!real) {
                pdl_wait(ctx);
                /* A routed product triggers only now, so that later products can prefetch the ids. */
                if (args.dispatch != LS_DENSE) {
                    pdl_trigger();
                }
                schedule.start();
                real = true;
            }
        }
    }
};

#endif
