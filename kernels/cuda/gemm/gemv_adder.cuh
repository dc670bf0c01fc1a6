/* The GEMV's adder warps. They add the consumers' values in the order of kernels/numerics/matmul.h, and run the epilogue.
 * A thread has a token of each group, and the same row of both halves of a tile. Between passes it keeps its sums in
 * shared memory:
 *
 *   totals   [tile of the run][token][row]   the total of each half, and the sums of their unfinished K slice */
#ifndef LS_CUDA_GEMM_GEMV_ADDER_CUH
#define LS_CUDA_GEMM_GEMV_ADDER_CUH

#include "kernels/cuda/gemm/gemv_shared.cuh"

/* A thread's sums for one token, and where they go. */
struct token_sums {
    bool exists;
    int column;
    float factor = 1.0F;
    float2 total = {}, slice = {}, addend = {};

    /* Without a conversion kernel, nothing else has looked at a column's id. One out of range fails the graph. */
    METHOD void route(const ls_matmul_args &args, const kernel_context &ctx, int id) {
        if (args.gemv.converts) {
            const ls_id_kind kind = ls_kind_of_id(&args.experts, id);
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

    METHOD void recall(bool is_kept, uint32_t kept) {
        uint4 sums = {};
        load_shared_if(exists && is_kept, stage_pointer(kept), sums);
        total = {ls_from_bits(sums.x), ls_from_bits(sums.y)};
        slice = {ls_from_bits(sums.z), ls_from_bits(sums.w)};
    }

    METHOD void keep(uint32_t kept) const {
        store_shared_if(exists, kept, uint4{ls_bits(total.x), ls_bits(total.y), ls_bits(slice.x), ls_bits(slice.y)});
    }

    /* The compiler would put a branch around each term, and then wait for each load in turn. */
    METHOD void add_term_if(bool wanted, uint32_t values, uint32_t scale) {
        asm volatile("{\n.reg .pred wanted;\n.reg .f32 x, y, s;\nsetp.ne.u32 wanted, %4, 0;\n"
                     "@wanted ld.shared.v2.f32 {x, y}, [%2];\n@wanted ld.shared.f32 s, [%3];\nabs.f32 s, s;\n"
                     "@wanted fma.rn.f32 %0, x, s, %0;\n@wanted fma.rn.f32 %1, y, s, %1;\n}"
                     : "+f"(slice.x), "+f"(slice.y)
                     : "r"(values), "r"(scale), "r"(static_cast<uint32_t>(wanted))
                     : "memory");
    }

    METHOD void end_slice_if(bool ends) {
        total = ends ? float2{total.x + slice.x, total.y + slice.y} : total;
        slice = ends ? float2{} : slice;
    }

    /* A result may replace its own addend, and no other. */
    METHOD void load_addends(bool wanted, const ls_matmul_part &part, int row) {
        const float *from = part.addend + column * part.addend_stride + row;
        addend = {load_if(wanted && exists && row < part.rows, from, -0.0F),
                  load_if(wanted && exists && row + HALF_ROWS < part.rows, from + HALF_ROWS, -0.0F)};
    }

    /* No NaN needs replacing, since a GPU's own NaN is the canonical one. */
    template <bool GATED> METHOD void store(int gate, const ls_matmul_part &part, int row) const {
        float *to = part.dst + static_cast<int64_t>(column) * part.rows + row;
        store_if(exists && row < part.rows, to,
                 GATED ? ls_matmul_gated(gate, total.x, total.y, factor) : ls_matmul_plain(total.x, factor, addend.x));
        if constexpr (!GATED) {
            store_if(exists && row + HALF_ROWS < part.rows, to + HALF_ROWS, ls_matmul_plain(total.y, factor, addend.y));
        }
    }
};

template <int GROUPS> struct gemv_adder {
    const ls_matmul_args &args;
    const kernel_context &ctx;
    const gemv_grid &grid;
    const gemv_job &job;
    int number;
    gemv_ring ring;
    int token = number * LS_GEMV_ADDER_TOKENS + lane_index() / HALF_ROWS; /* in a group */
    int own_row = lane_index() % HALF_ROWS;
    token_sums sums[GROUPS] = {};

    template <typename Visitor> METHOD void for_tokens(Visitor visit) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            visit(sums[group], group);
        }
    }

    /* A K slice may begin in an earlier stage, and end in a later one. */
    METHOD void add_stage(int k_block, bool is_last) {
        const ls_gemv_block &block = args.gemv.block;
        const uint32_t pair = ring.memory() + block.values_at + token / 2 * block.pair_bytes;
        uint32_t values = pair + own_row * sizeof(float4) + token % 2 * sizeof(float2);
        uint32_t scales = pair + SCALES_AT + token % 2 * sizeof(float);
        int taken = k_block & (LS_SLICE_BLOCKS - 1);
#pragma unroll 1
        for (int left = min(block.consumers, grid.k_blocks - k_block); left > 0; taken = 0) {
            const int terms = min(left, LS_SLICE_BLOCKS - taken);
            for_tokens([&](token_sums &own, int group) INLINED {
                const int first = group * ROW_LANES * block.pair_bytes;
                const int wanted = own.exists ? terms : 0;
                const uint32_t own_values = opaque(values + first);
                const uint32_t own_scales = opaque(scales + first);
#pragma unroll
                for (int i = 0; i < LS_SLICE_BLOCKS; i++) {
                    const int at = i * LS_GEMV_VALUE_BYTES;
                    own.add_term_if(i < wanted, own_values + at, own_scales + at);
                }
                own.end_slice_if(taken + terms == LS_SLICE_BLOCKS || is_last);
            });
            values += terms * LS_GEMV_VALUE_BYTES;
            scales += terms * LS_GEMV_VALUE_BYTES;
            left -= terms;
        }
    }

    METHOD void run() {
        const ls_gemv_block &block = args.gemv.block;
        const ls_matmul_part &part = *job.part;
        for_tokens([&](token_sums &own, int group) INLINED {
            own = {group * GROUP_TOKENS + token < job.expert_tile.count,
                   job.expert_tile.first + group * GROUP_TOKENS + token};
            if (args.dispatch != LS_DENSE) {
                own.route(args, ctx, job.expert_tile.expert);
            }
        });
        const uint32_t totals = ring.stages + block.totals_at + (token * HALF_ROWS + own_row) * sizeof(float4);
#pragma unroll 1
        for (gemv_step step; step.tile < job.tiles; step.advance(block, grid, job.tiles)) {
            const bool is_last = step.k_block + block.consumers >= grid.k_blocks;
            const int row = job.row_of(step.tile, 0) + own_row;
            const auto kept = [&](int group) INLINED {
                return totals + (step.tile - step.run) * block.tile_bytes + group * GROUP_TOKENS * LS_GEMV_TOTAL_BYTES;
            };
            for_tokens([&](token_sums &own, int group) INLINED {
                own.load_addends(is_last && part.addend, part, row);
                own.recall(step.k_block, kept(group));
            });
            ring.wait(gemv_ring::DONE);
            add_stage(step.k_block, is_last);
            mbarrier_arrive_if(true, ring.barrier(gemv_ring::EMPTY));
            ring.advance();
            if (!is_last) {
                for_tokens([&](token_sums &own, int group) INLINED { own.keep(kept(group)); });
            } else if (job.gated) {
                for_tokens([&](token_sums &own, int) INLINED { own.store<true>(args.gate, part, row); });
            } else {
                for_tokens([&](token_sums &own, int) INLINED { own.store<false>(args.gate, part, row); });
            }
        }
    }
};

#endif
