/* The GEMV's blocks and their shared memory, and what its load loops touch. compat/tiles/gemv_guard.cu checks the one
 * against the other at compile time. No figure here changes a result. */
#ifndef LS_CUDA_CONFIG_GEMV_TILES_H
#define LS_CUDA_CONFIG_GEMV_TILES_H

#include "kernels/cuda/config/tile_tables.h"

/* clang-format off */
/* Only Hopper's row has been timed on its own card.
 *   converted  the most K blocks of a lone token that the GEMV converts itself. Every block repeats that work, so it
 *              pays for long rows only where a kernel costs more, without PDL.
 *   flying     KiB of weights in flight for each SM
 *   filling    with PDL, the bytes a cycle at which an SM loads until its activations have come
 *   ahead      the most KiB of the next product's weights that an SM prefetches to L2. That gains nothing on an H200,
 *              whose L2 is hardly faster than its memory.
 *   pace       the bytes a cycle at which it does, a little under memory's bandwidth
 *    table converted flying filling ahead pace */
#define LS_GEMV_TABLES(X)             \
    X(sm_75,  128,  72,  0,   0,  0)  \
    X(sm_80,  128,  72,  0,   0,  0)  \
    X(sm_86,  128,  72,  0,   0,  0)  \
    X(sm_89,  128,  72,  0,   0,  0)  \
    X(sm_90,   16,  72, 13,  96, 13)  \
    X(sm_100,  16, 108, 24,  96, 24)  \
    X(sm_120,  16,  72, 13, 248,  5)  \
    X(sm_121,  16,  72,  2, 124,  2)
/* clang-format on */

enum {
    LS_GEMV_SPARE_SHARED = 3 << 10, /* of an SM, so that the next small kernel fits too */
    LS_GEMV_STATIC_SHARED = 512,
    LS_GEMV_MOST_STAGES = 6,
    LS_GEMV_MOST_CONSUMERS = 20,
    LS_GEMV_MOST_HELPERS = 4,    /* two producers and two adders */
    LS_GEMV_NARROW = 10,         /* so few consumers need only one producer */
    LS_GEMV_MOST_BLOCKS = 4,     /* on an SM */
    LS_GEMV_SHORT_RUN = 4,       /* tiles that a run may always have */
    LS_GEMV_LONG_RUN = 32,       /* and if there is room */
    LS_GEMV_ADDER_TOKENS = 4,    /* of each group of 8, for one adder warp */
    LS_GEMV_FOLDED_TOKENS = 4,   /* so few leave half of an MMA's columns for their low limbs */
    LS_GEMV_NORM_BLOCKS = 32,    /* the most K blocks whose norm the GEMV measures */
    LS_GEMV_VALUE_BYTES = 144,   /* of a K block's values and scales, for a warp tile and two tokens */
    LS_GEMV_TOTAL_BYTES = 128,   /* of a warp tile's sums between passes, for one token */
    LS_GEMV_LONE_BYTES = 576,    /* through which a consumer rearranges a lone token */
    LS_GEMV_PACED_ROWS = 4,      /* that the producers load at a time, at a pace */
    LS_GEMV_AHEAD_RUN = 4 << 10, /* bytes that are prefetched at a time */
};

/* The types that multiply a lone token in int8. */
LS_CONSTANT_FN bool ls_has_byte_product(int type) {
    return type == LS_Q4_K || type == LS_PQ2_0 || type == LS_PTQ1_0;
}

/* Of a thread. The kernel has instances for up to 8 and up to 16 tokens. The ternary types in int8 have one of their own
 * for 1 token, with so few registers that 24 warps fit an SM. Hopper needs all its warps to keep up with its memory,
 * and other cards get the registers not to spill. A card's code may have no more than any table that it can run. */
LS_CONSTANT_FN int ls_gemv_registers(int type_group, int instance, int table) {
    const bool is_hopper = table == LS_TABLE_sm_90;
    const bool is_common = type_group == LS_TYPE_GROUP_COMMON && table != LS_TABLE_sm_75;
    if (instance > 8) {
        return is_hopper ? 128 : 168;
    }
    return instance == 1 ? 80 : is_hopper || is_common ? 96 : 128;
}

/* The most consumers of an instance. With 20, a row of 5,120 takes one pass. */
LS_CONSTANT_FN int ls_gemv_widest(int instance) {
    return instance == 1 ? LS_GEMV_MOST_CONSUMERS : instance <= 8 ? 16 : 8;
}

/* Each of an SM's four schedulers has 16K registers. */
LS_CONSTANT_FN int ls_gemv_resident_warps(int type_group, int instance, int table) {
    return (16 << 10) / (32 * ls_gemv_registers(type_group, instance, table)) * 4;
}

/* What a launch asks of the GEMV's block. Sizes are those of its widest weights. */
struct ls_gemv_demand {
    int type_group, instance;
    int tokens; /* the most of an expert tile */
    int k_blocks, k_block_bytes;
    int slack; /* bytes that a misaligned row needs besides */
    int codebook_bytes;
    int widest;  /* the most consumers */
    bool copies; /* whether they should copy their next K block from scratch */
};

LS_CONSTANT_FN int ls_gemv_slack(int type) {
    return ls_max_row_offset(type) ? ls_max_row_offset(type) + LS_OVERREAD : 0;
}

LS_CONSTANT_FN int ls_gemv_at_most(int value, int most) {
    return value < most ? value : most;
}

/* The fewest consumers that take a row in as few passes as `widest` would. */
LS_CONSTANT_FN int ls_gemv_even_consumers(int k_blocks, int widest) {
    const int passes = (k_blocks + widest - 1) / widest;
    return (k_blocks + passes - 1) / passes;
}

/* The K blocks of a row that fall to the busiest of an SM's four schedulers. */
LS_CONSTANT_FN int ls_gemv_turns(int k_blocks, int consumers) {
    return k_blocks / consumers * ((consumers + 3) / 4) + (k_blocks % consumers + 3) / 4;
}

/* The block with so many consumers, and at most so many shares. It has as many stages as fit, which may be none. */
LS_CONSTANT_FN struct ls_gemv_block ls_gemv_layout(struct ls_gemv_demand demand, int table, int consumers,
                                                   int most_shares) {
    const bool has_passes = demand.k_blocks > consumers;
    const int producers = consumers > LS_GEMV_NARROW ? 2 : 1;
    const int adders = demand.tokens > LS_GEMV_ADDER_TOKENS ? 2 : 1;
    const int warps = consumers + producers + adders;
    const int shares =
        ls_gemv_at_most(ls_gemv_resident_warps(demand.type_group, demand.instance, table) / warps, most_shares);
    /* An odd number of vec16s spreads the rows over the banks, and two more vec16s spread the pairs of tokens. */
    const int pitch = ((consumers * demand.k_block_bytes + demand.slack + LS_VEC16 - 1) / LS_VEC16 | 1) * LS_VEC16;
    const int pair_bytes = (consumers * LS_GEMV_VALUE_BYTES + 127) / 128 * 128 + 2 * LS_VEC16;
    const int pairs = (demand.tokens + 1) / 2;
    const int stage_bytes = 16 * pitch + pairs * pair_bytes;
    const int copied = demand.copies && has_passes ? 2 * pairs * LS_OPERAND_BYTES : 0;
    const int header_bytes = (demand.tokens + 3) / 4 * 4 * (LS_GROUP_SUM_BYTES + 4);
    const int own_bytes = (copied ? copied + header_bytes : 0) + (demand.tokens == 1 ? LS_GEMV_LONE_BYTES : 0);
    const int tile_bytes = has_passes ? demand.tokens * LS_GEMV_TOTAL_BYTES : 0;
    const int sm = ls_table_shared(table) + LS_SHARED_PER_BLOCK;
    const int room = (sm - LS_GEMV_SPARE_SHARED) / shares / 128 * 128 - LS_SHARED_PER_BLOCK - LS_GEMV_STATIC_SHARED -
                     demand.codebook_bytes - consumers * own_bytes;
    const int stages = ls_gemv_at_most((room - LS_GEMV_SHORT_RUN * tile_bytes) / stage_bytes, LS_GEMV_MOST_STAGES);
    const int codebook_at = stages * stage_bytes;
    const int run_tiles = tile_bytes ? ls_gemv_at_most((room - codebook_at) / tile_bytes, LS_GEMV_LONG_RUN) : 1 << 24;
    const int own_at = codebook_at + demand.codebook_bytes;
    const int totals_at = own_at + consumers * own_bytes;
    const int end = totals_at + run_tiles * tile_bytes;
    /* If one more block fitted, some SMs would get it while others went short, and the fullest would set the pace. */
    const int least = sm / (shares + 1);
    /* clang-format off */
    const struct ls_gemv_block block = {consumers, producers, adders, warps, demand.instance, shares,
                                        stages, stage_bytes, pitch, 16 * pitch, pair_bytes,
                                        codebook_at, own_at, own_bytes, copied,
                                        totals_at, tile_bytes, run_tiles, end < least ? least : end};
    /* clang-format on */
    return block;
}

/* Where two stages do not fit, a block first takes more of its SM, and then fewer K blocks at a time. A block that is
 * alone on its SM has consumers in fours, if that saves a sixth of the turns: 20 K blocks go as 12 and 8. */
LS_CONSTANT_FN struct ls_gemv_block ls_gemv_block_for(struct ls_gemv_demand demand, int table) {
    const int k_blocks = demand.k_blocks;
    const int fitting = ls_gemv_resident_warps(demand.type_group, demand.instance, table) - LS_GEMV_MOST_HELPERS;
    const int widest = ls_gemv_at_most(demand.widest, fitting);
    struct ls_gemv_block block =
        ls_gemv_layout(demand, table, ls_gemv_even_consumers(k_blocks, widest), LS_GEMV_MOST_BLOCKS);
    while (block.stages < 2 && block.shares > 1) {
        block = ls_gemv_layout(demand, table, block.consumers, block.shares - 1);
    }
    while (block.stages < 2 && block.consumers > 1) {
        block = ls_gemv_layout(demand, table, ls_gemv_even_consumers(k_blocks, block.consumers - 1), 1);
    }
    const int fours = (block.consumers + 3) / 4 * 4;
    if (block.shares > 1 || fours > widest ||
        6 * ls_gemv_turns(k_blocks, fours) > 5 * ls_gemv_turns(k_blocks, block.consumers)) {
        return block;
    }
    const struct ls_gemv_block wider = ls_gemv_layout(demand, table, fours, 1);
    return wider.stages >= ls_gemv_at_most(block.stages, 3) ? wider : block;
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
