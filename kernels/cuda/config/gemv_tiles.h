/* The GEMV's blocks and their shared memory, and what its load loops touch. compat/tiles/gemv_guard.cu checks the one
 * against the other at compile time. No figure here changes a result. */
#ifndef LS_CUDA_CONFIG_GEMV_TILES_H
#define LS_CUDA_CONFIG_GEMV_TILES_H

#include "kernels/cuda/config/tile_tables.h"

/* clang-format off */
/* Only Hopper's row has been timed on its own card.
 *   converted  the most K blocks of a lone token that the GEMV converts itself. Every block repeats that work, so it
 *              pays for long rows only where a kernel costs more, without PDL.
 *   flying     KiB of weights in flight for each SM; more would only delay the small kernels' loads
 *   ahead      the most KiB of the next product's weights that an SM prefetches to L2, with TMA
 *   pace       the bytes a cycle at which it does, a little under memory's bandwidth
 *    table converted flying ahead pace */
#define LS_GEMV_TABLES(X)          \
    X(sm_75,  128, 36,   0,  0)    \
    X(sm_80,  128, 36,   0,  0)    \
    X(sm_86,  128, 36,   0,  0)    \
    X(sm_89,  128, 36,   0,  0)    \
    X(sm_90,   16, 36, 248, 13)    \
    X(sm_100,  16, 72, 248, 24)    \
    X(sm_120,   8, 36, 248,  5)    \
    X(sm_121,   8, 36, 124,  2)
/* clang-format on */

enum {
    LS_GEMV_SPARE_SHARED = 2 << 10, /* of an SM, so that the next small kernel fits too */
    LS_GEMV_MOST_STAGES = 6,
    LS_GEMV_MOST_BLOCKS = 4,                    /* on an SM */
    LS_GEMV_SHORT_RUN = 4,                      /* tiles that a run may always have */
    LS_GEMV_LONG_RUN = 16,                      /* and if there is room */
    LS_GEMV_FOLDED_TOKENS = 4,                  /* so few leave half of an MMA's columns for their low limbs */
    LS_GEMV_NORM_TURNS = 4,                     /* the most K blocks that a consumer measures for a norm */
    LS_GEMV_TOTAL_BYTES = 16 * 4,               /* of a warp tile's sums, for each column of its MMAs */
    LS_GEMV_LONE_BYTES = LS_SLICE_BLOCKS * 576, /* through which the consumers rearrange a lone token */
    LS_GEMV_VALUE_BYTES = 144,
    LS_GEMV_AHEAD_RUN = 4 << 10, /* bytes that are prefetched at a time */
};

/* The kernel has instances for 8 and 16 tokens, and for some types one that multiplies a lone token in int8. */
LS_CONSTANT_FN bool ls_has_byte_product(int type) {
    return type == LS_Q4_K || type == LS_PQ2_0 || type == LS_PTQ1_0;
}

LS_CONSTANT_FN int ls_gemv_static_shared(int tokens) {
    return (tokens == 1 ? 3 : 9) << 10;
}

/* Of a thread. An SM holds one of the largest blocks with 128, two with 96, and two and a small kernel with 72. Plain
 * loads need 96. */
LS_CONSTANT_FN int ls_gemv_registers(int tokens, bool has_tma) {
    return tokens > 8 ? 128 : tokens > 1 || !has_tma ? 96 : 72;
}

/* The blocks that an SM has registers for. A block has its consumer warps and two more. */
LS_CONSTANT_FN int ls_gemv_fitting_blocks(int registers, int consumers) {
    const int blocks = (16 << 10) / (32 * registers) * 4 / (consumers + 2);
    return blocks < LS_GEMV_MOST_BLOCKS ? blocks : LS_GEMV_MOST_BLOCKS;
}

/* What a launch asks of the GEMV's shared memory. Sizes are those of its widest weights. */
struct ls_gemv_demand {
    int tokens, k_blocks, k_block_bytes;
    int slack; /* bytes that a misaligned row needs besides */
    int codebook_bytes;
    bool is_lone; /* each expert tile has one token */
    int shares;   /* blocks that should fit on an SM */
};

LS_CONSTANT_FN int ls_gemv_slack(int type) {
    return ls_max_row_offset(type) ? ls_max_row_offset(type) + LS_OVERREAD : 0;
}

/* The layout with this many consumers and shares. It has as many stages as fit, which may be none. */
LS_CONSTANT_FN struct ls_gemv_memory ls_gemv_layout(struct ls_gemv_demand demand, int table, int consumers,
                                                    int shares) {
    const int sm = ls_table_shared(table) + LS_SHARED_PER_BLOCK;
    const int fixed = ls_gemv_static_shared(demand.tokens);
    const int lone_bytes = demand.is_lone ? LS_GEMV_LONE_BYTES : 0;
    const int room = (sm - LS_GEMV_SPARE_SHARED) / shares / 128 * 128 - LS_SHARED_PER_BLOCK - fixed -
                     demand.codebook_bytes - lone_bytes;
    /* An odd number of vec16s spreads the rows over the banks. */
    const int pitch = ((consumers * demand.k_block_bytes + demand.slack + LS_VEC16 - 1) / LS_VEC16 | 1) * LS_VEC16;
    const int sums = demand.k_blocks <= consumers ? 0 : consumers == LS_SLICE_BLOCKS ? 1 : 2;
    const int tile_bytes = sums * (demand.tokens > 8 ? 16 : 8) * LS_GEMV_TOTAL_BYTES;
    const int fitting = (room - LS_GEMV_SHORT_RUN * tile_bytes) / (16 * pitch);
    const int stages = fitting < LS_GEMV_MOST_STAGES ? fitting : LS_GEMV_MOST_STAGES;
    const int codebook_at = stages * 16 * pitch;
    const int spare_tiles = tile_bytes ? (room - codebook_at) / tile_bytes : 1 << 30;
    const int run_tiles = tile_bytes && spare_tiles > LS_GEMV_LONG_RUN ? LS_GEMV_LONG_RUN : spare_tiles;
    const int lone_at = codebook_at + demand.codebook_bytes;
    const int totals_at = lone_at + lone_bytes;
    /* If one more block fitted, some SMs would get it while others went short, and the fullest would set the pace. */
    const int least = sm / (shares + 1) - fixed;
    const int end = totals_at + run_tiles * tile_bytes;
    const struct ls_gemv_memory memory = {consumers,   shares,  pitch,     stages,     run_tiles,
                                          codebook_at, lone_at, totals_at, tile_bytes, end < least ? least : end};
    return memory;
}

/* Where two stages do not fit, a block first takes more of its SM, and then fewer K blocks at a time. */
LS_CONSTANT_FN struct ls_gemv_memory ls_gemv_memory_for(struct ls_gemv_demand demand, int table) {
    struct ls_gemv_memory memory = ls_gemv_layout(
        demand, table, demand.k_blocks < LS_SLICE_BLOCKS ? demand.k_blocks : LS_SLICE_BLOCKS, demand.shares);
    while (memory.stages < 2 && memory.shares > 1) {
        memory = ls_gemv_layout(demand, table, memory.consumers, memory.shares - 1);
    }
    for (int consumers = LS_SLICE_BLOCKS / 2; memory.stages < 2 && consumers; consumers /= 2) {
        memory = consumers < memory.consumers ? ls_gemv_layout(demand, table, consumers, 1) : memory;
    }
    return memory;
}

#ifdef __cplusplus
/* Tokens count from the first of an expert tile, and bytes from the start of a row in a stage. */
struct gemv_loads {
    LS_CONSTANT_FN bool is_wanted(int token, int count) {
        return token < count;
    }

    /* The copy of a row's part of a stage starts and ends at a multiple of 16 bytes. */
    LS_CONSTANT_FN int copy_size(int offset, int bytes) {
        return (offset + bytes + LS_VEC16 - 1) & ~(LS_VEC16 - 1);
    }
};
#endif

#endif
