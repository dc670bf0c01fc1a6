/* The GEMV's sums across K blocks, in the order of kernels/numerics/matmul.h, and its epilogue. Every warp leaves the
 * values of its K block in shared memory. The warps then take turns to add them, with a thread for each token and each
 * row of a half. There are two sets of values, so the next step need not wait for that.
 *
 *   values   [set][pair of tokens][K block]   8 rows of [token][half], and then the two tokens' scales
 *   totals   [tile of the run][token][row]    the total of each half, and the sums of an unfinished K slice */
#ifndef LS_CUDA_GEMM_GEMV_SUMS_CUH
#define LS_CUDA_GEMM_GEMV_SUMS_CUH

#include "kernels/cuda/gemm/gemv/job.cuh"

constexpr int WARP_TOKENS = WARP / HALF_ROWS; /* that one warp adds for */
constexpr int SCALES_AT = HALF_ROWS * sizeof(float4);

struct gemv_adder {
    const ls_matmul_args &args;
    const kernel_context &ctx;
    const gemv_grid &grid;
    const gemv_job &job;
    int token;
    gemv_ring ring;
    bool exists = token < job.expert_tile.count;
    int own_row = lane_index() % HALF_ROWS;
    int column = job.expert_tile.first + token;
    float factor = 1.0F;

    /* Without a conversion kernel, nothing else has looked at a column's id. One out of range fails the graph. */
    METHOD void find_routed_column() {
        if (args.gemv.converts) {
            const ls_id_kind kind = ls_kind_of_id(&args.experts, job.expert_tile.expert);
            if (kind == LS_ID_OUT_OF_RANGE) {
                ctx.trace->bad_index = ctx.tag;
            }
            factor = ls_column_factor(kind);
            return;
        }
        factor = load_if(exists && args.experts.ids,
                         reinterpret_cast<const float *>(ctx.scratch + args.factors_at) + column, 1.0F);
        column = load_if(exists && args.dispatch == LS_SORTED,
                         reinterpret_cast<const int32_t *>(ctx.scratch + args.sorted_ids_at) + column, column);
    }

    static METHOD void add_term_if(bool wanted, uint32_t values, uint32_t scale, float2 &sums) {
        asm volatile("{\n.reg .pred wanted;\n.reg .f32 x, y, s;\nsetp.ne.u32 wanted, %4, 0;\n"
                     "@wanted ld.shared.v2.f32 {x, y}, [%2];\n@wanted ld.shared.f32 s, [%3];\nabs.f32 s, s;\n"
                     "@wanted fma.rn.f32 %0, x, s, %0;\n@wanted fma.rn.f32 %1, y, s, %1;\n}"
                     : "+f"(sums.x), "+f"(sums.y)
                     : "r"(values), "r"(scale), "r"(static_cast<uint32_t>(wanted))
                     : "memory");
    }

    /* A K block's slot is its number, counted from the first of the stage's first K slice. */
    METHOD void add_stage(int k_block, bool is_last, float2 &total, float2 &slice) const {
        const ls_gemv_block &block = args.gemv.block;
        const int own = exists ? token : 0;
        const uint32_t pair = ring.memory() + block.values_at + own / 2 * block.pair_bytes;
        uint32_t values = pair + own_row * sizeof(float4) + own % 2 * sizeof(float2);
        uint32_t scales = pair + SCALES_AT + own % 2 * sizeof(float);
        const int count = min(block.consumers, grid.k_blocks - k_block);
        int taken = k_block & (LS_SLICE_BLOCKS - 1); /* of the K slice, by earlier stages */
#pragma unroll 1
        for (int left = count; left > 0; taken = 0) {
            const int terms = min(left, LS_SLICE_BLOCKS - taken);
#pragma unroll
            for (int i = 0; i < LS_SLICE_BLOCKS; i++) {
                add_term_if(i < terms, values + i * LS_GEMV_VALUE_BYTES, scales + i * LS_GEMV_VALUE_BYTES, slice);
            }
            const bool ends = taken + terms == LS_SLICE_BLOCKS || is_last;
            total = ends ? float2{total.x + slice.x, total.y + slice.y} : total;
            slice = ends ? float2{} : slice;
            values = opaque(values + terms * LS_GEMV_VALUE_BYTES);
            scales = opaque(scales + terms * LS_GEMV_VALUE_BYTES);
            left -= terms;
        }
    }

    /* A result may replace its own addend, and no other. No NaN needs replacing, since a GPU's own NaN is the canonical
     * one. */
    METHOD void run() {
        const ls_gemv_block &block = args.gemv.block;
        if (args.dispatch != LS_DENSE) {
            find_routed_column();
        }
        const int rows = exists ? job.part->rows : 0;
        float *results = job.part->dst + static_cast<int64_t>(column) * rows;
        const float *addends = job.part->addend + column * job.part->addend_stride;
        const uint32_t totals = ring.stages + block.totals_at + (token * HALF_ROWS + own_row) * sizeof(float4);
#pragma unroll 1
        for (gemv_step step; step.tile < job.tiles; step.advance(block, grid, job.tiles)) {
            const bool is_last = step.k_block + block.consumers >= grid.k_blocks;
            const int row = job.row_of(step.tile, 0) + own_row;
            const bool has_addends = is_last && job.part->addend;
            const float2 addend = {load_if(has_addends && row < rows, addends + row, -0.0F),
                                   load_if(has_addends && row + HALF_ROWS < rows, addends + row + HALF_ROWS, -0.0F)};
            const uint32_t kept = totals + (step.tile - step.run) * block.tile_bytes;
            uint4 earlier = {};
            load_shared_if(exists && step.k_block, stage_pointer(kept), earlier);
            float2 total = {ls_from_bits(earlier.x), ls_from_bits(earlier.y)};
            float2 slice = {ls_from_bits(earlier.z), ls_from_bits(earlier.w)};
            ring.wait(gemv_ring::DONE);
            add_stage(step.k_block, is_last, total, slice);
            mbarrier_arrive_if(true, ring.barrier(gemv_ring::EMPTY));
            ring.advance();
            if (!is_last) {
                store_shared_if(exists, kept,
                                uint4{ls_bits(total.x), ls_bits(total.y), ls_bits(slice.x), ls_bits(slice.y)});
            } else if (job.gated) {
                store_if(row < rows, results + row, ls_matmul_gated(args.gate, total.x, total.y, factor));
            } else {
                store_if(row < rows, results + row, ls_matmul_plain(total.x, factor, addend.x));
                store_if(row + HALF_ROWS < rows, results + row + HALF_ROWS, ls_matmul_plain(total.y, factor, addend.y));
            }
        }
        STAMP(10);
    }
};

#endif
