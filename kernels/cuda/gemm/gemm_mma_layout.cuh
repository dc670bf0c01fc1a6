/* What the launcher of the mma.sync GEMM works out for its kernel. */
#ifndef LS_CUDA_GEMM_GEMM_MMA_LAYOUT_CUH
#define LS_CUDA_GEMM_GEMM_MMA_LAYOUT_CUH

#include "kernels/cuda/gemm/tile_job.cuh"

struct weight_format {
    int k_block_bytes, pitch, first_refined_pass;
    int most_offset; /* of a row, past a multiple of 16 bytes */
    bool has_minimums;
};

LS_CONSTANT_FN weight_format format_of(int type) {
    return {ls_k_block_bytes(type), ls_row_pitch(type),
            ls_rule_of(type) == LS_FLOAT_RULE ? LOW_WEIGHTS : LOW_ACTIVATIONS, ls_max_row_offset(type),
            ls_has_minimums(type)};
}

struct mma_layout {
    job_layout jobs;
    weight_format formats[LS_MATMUL_PARTS];
    int inner_k_blocks[LS_MATMUL_PARTS]; /* the first ones, whose vec16s all end within their row */
    int64_t quarter_bytes;               /* of all slots in scratch */
    int64_t headers_at, header_step;     /* in scratch: the first K block's scales, and from one to the next */
    int64_t strips_at[2];                /* in scratch, from a K block's scales */
    int smem_tile_bytes, stages_at;
    int phase_bit; /* of a K block's number, that gives the phase of its stage. Jobs start at multiples of twice that. */
    int row_warps;    /* side by side along the rows */
    int loaded_rows;  /* of a stage, by each warp */
    int turn_bytes;   /* of an smem tile, that the block loads in one turn */
    int half_rows[4]; /* of a stage, from the first half of a warp's tiles to each */
    bool uses_tma;
    bool is_plain; /* the activations of a step take one turn of cp.async */
};

static inline mma_layout lay_out_mma(const ls_matmul_args &args, int warp_tokens, int warps) {
    mma_layout layout = {};
    layout.jobs = lay_out_jobs(args);
    for (int part = 0; part < args.part_count; part++) {
        const weight_format format = format_of(args.parts[part].type);
        const int overrun = gemm_mma_loads::overrun(format.most_offset);
        layout.formats[part] = format;
        layout.inner_k_blocks[part] = static_cast<int>((args.parts[part].row_bytes - overrun) / format.k_block_bytes);
    }

    const int64_t slots = ls_slot_pitch(&args);
    layout.quarter_bytes = slots * LS_SMEM_TILE_ROW;
    layout.headers_at = layout.quarter_bytes * QUARTERS * layout.jobs.k_blocks;
    layout.header_step = slots * gemm_loads::header_bytes(1, true);
    layout.strips_at[0] = slots * gemm_loads::header_bytes(1, false);
    layout.strips_at[1] = layout.strips_at[0] + slots * LS_VEC16;

    layout.smem_tile_bytes = gemm_loads::smem_tile_bytes(args.tile.tokens);
    layout.stages_at = args.memory.smem_tiles * layout.smem_tile_bytes;
    layout.phase_bit = args.split_blocks > args.memory.stages ? args.memory.stages : 0;
    layout.row_warps = warps / (args.tile.tokens / warp_tokens);
    layout.loaded_rows = args.tile.rows / warps;
    layout.turn_bytes = gemm_mma_loads::turn_bytes(warps * WARP, warp_tokens);
    for (int half = 0; half < 4; half++) {
        const bool gated = args.gate != LS_IDENTITY;
        layout.half_rows[half] = gated ? half % 2 * args.tile.rows / 2 + half / 2 * HALF_ROWS : half * HALF_ROWS;
    }
    layout.uses_tma = ls_table_loader(args.table) == LS_TMA;
    layout.is_plain = !layout.uses_tma && layout.turn_bytes == layout.smem_tile_bytes;
    return layout;
}

#endif
