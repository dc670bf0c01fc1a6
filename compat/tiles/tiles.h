/* Chooses how a kernel's work is laid over a device, from the tables in kernels/cuda/config/. No choice changes a
 * result, unless the target may vary. A planner picks a row here, once, and the launcher runs exactly that row. */
#ifndef LS_COMPAT_TILES_TILES_H
#define LS_COMPAT_TILES_TILES_H

#include "compat/tiles/padding.h"
#include "kernels/cuda/config/decode_tiles.h"
#include "kernels/cuda/config/gemv_tiles.h"
#include "kernels/cuda/config/online_tiles.h"
#include "kernels/cuda/config/prefill_tiles.h"

/* A tuner chooses a tile for each weight type and width. Width w is for up to 8 << w tokens, and the last for any more.
 * In a routed product those are the tokens that most experts get. */
enum { LS_MATMUL_WIDTHS = 5, LS_MOST_CANDIDATES = 12 };

/* What a tuner may choose for the GEMV. A zero, or a figure out of range, leaves the table's choice. */
struct ls_gemv_tuning {
    int loader;     /* 1 more than an enum ls_loader, up to the table's own */
    int flying_kib; /* of weights in flight for each SM, up to 256 */
    int blocks;     /* for each SM, up to as many as it has registers for */
    int converted;  /* the most K blocks of a lone token that the GEMV converts itself */
};

/* What planning needs to know of a device. */
struct ls_target {
    bool is_reference;
    int sm_count;
    int numerics;      /* 1 on the devices that replay receipts of numerics 1 */
    int table;         /* enum ls_tile_table */
    int dispatch;      /* of routed products: LS_SORTED, LS_UNSORTED, or LS_DENSE to leave the choice */
    int ptq1_mmvq_max; /* the most tokens that PTQ1_0 sends to a table's first row */
    bool may_vary;     /* BATCH_INVARIANT is off, so a kernel's bits may depend on the batch */
    struct ls_gemv_tuning gemv;
    /* 0 for the table's own choice, or 1 more than a candidate's number. One that cannot serve a product is ignored. */
    uint8_t tuned[LS_TYPE_UNKNOWN][LS_MATMUL_WIDTHS];
    /* A tuner's choices for attention. Any value but those named leaves the choice to the planner. */
    int attention_rows;   /* 16 or 32: the most query rows in a tile */
    int attention_blocks; /* 1: one block on an SM, even where two fit */
};

/* The matmul tiles that a table's cards can run. They end with one of zeros. */
const struct ls_tile *ls_matmul_candidates(int table);

const char *ls_tile_kernel_name(int kernel);

/* Fills in the rest of the arguments. Returns the bytes of scratch, or 0 if the products are better left apart. */
int64_t ls_tile_expert_block(const struct ls_target *target, bool would_sort, struct ls_expert_block_args *args);

/* Whether it is worth timing a candidate for this type and width. */
bool ls_is_candidate_for(int table, struct ls_tile tile, int type, int width);

/* The tiles that the `tile` of ls_attention_args numbers. */
extern const struct ls_attention_tile ls_attention_table[LS_ATTENTION_TILES];

/* Each fills in the tile, the splits and the scratch layout, and returns the bytes of scratch. */
int64_t ls_tile_matmul(const struct ls_target *target, struct ls_matmul_args *args);
int64_t ls_tile_attention(const struct ls_target *target, struct ls_attention_args *args);

/* The same for attention with an online softmax, if the target permits it and it is the faster. Otherwise it returns
 * false and changes nothing. */
bool ls_tile_online_attention(const struct ls_target *target, struct ls_attention_args *args, int64_t *scratch);

/* The part of ls_tile_matmul that is the GEMV's own. It needs the tile, the codebook and the expert tiles. */
void ls_tile_gemv(const struct ls_target *target, struct ls_matmul_args *args);

/* Chooses the splits for attention's tiles of `rows` by `keys`, of which the GPU holds `resident` at once, and a
 * launch may take `tiles`. Returns the bytes of scratch that the splits need. */
int64_t ls_choose_splits(struct ls_attention_args *args, int rows, int keys, int64_t resident, int64_t tiles);

/* The parts of ls_tile_attention that are prefill attention's own. */
bool ls_suits_prefill(const struct ls_target *target, const struct ls_attention_args *args);
int64_t ls_tile_prefill(const struct ls_target *target, struct ls_attention_args *args);

/* The scratch to reserve for attention over this cache, whatever the queries and however much of it is in use. */
int64_t ls_attention_reserve(const struct ls_target *target, const struct ls_attention_args *args);

#endif
