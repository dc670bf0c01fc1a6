/* A thread's share of attention: a tile of query rows that have one KV head, and all of its keys or a split of them.
 *
 * It takes two passes over blocks of keys. The first stores the scores and finds the rows' tops. The second sums under
 * the final tops, so no limb is ever dropped, and a weight can be cut into the three pieces that suit 16-bit products.
 * A block that the mask hides from the whole tile is not read. */
#ifndef LS_CPU_ATTENTION_SHARE_H
#define LS_CPU_ATTENTION_SHARE_H

#include "kernels/cpu/runtime.h"
#include "kernels/cpu/vector.h"

enum {
    BLOCK_KEYS = 64,
    BLOCK_VECTORS = BLOCK_KEYS / LS_LANES,
    MOST_ROWS = 64,
    STRIP = 2 * LS_LANES, /* heads are padded with zeros to whole strips of this many elements */
};

struct share_row {
    _Alignas(64) int16_t q[LS_ATTENTION_MAX_K_SIZE]; /* each strip in the order that v_pairs gives */
    int64_t numerators[LS_ATTENTION_MAX_V_SIZE];
    i32v weight_exponents, value_exponents, spoiled; /* for the keys of each lane: the largest, and whether any */
    struct ls_row_sums sums;
    struct ls_query query;
    float factor, mask_factor;
};

/* What the first pass leaves of a block. The rest is set only for rows that see it. */
struct scored_block {
    _Alignas(64) uint64_t seeing;               /* a bit for each row */
    _Alignas(64) int32_t exponents[BLOCK_KEYS]; /* of the values, with their shift */
    float scores[][BLOCK_KEYS];
};

struct share {
    const struct ls_attention_args *args;
    const struct ls_launch_config *how;
    struct ls_query_tile at;
    int row_count;
    int split, splits; /* it has block `split` of the keys, and each one that is `splits` further */
    struct share_row *rows;
    char *blocks;
};

LS_FN int64_t scored_block_bytes(int rows) {
    return (int64_t)sizeof(struct scored_block) + rows * (int64_t)sizeof(float[BLOCK_KEYS]);
}

LS_FN struct scored_block *scored_block_at(const struct share *share, int first_key) {
    return (struct scored_block *)(share->blocks +
                                   first_key / BLOCK_KEYS / share->splits * scored_block_bytes(share->row_count));
}

/* Lists the rows that see a block, and returns how many there are. */
LS_FN int list_seeing_rows(const struct scored_block *block, int rows[MOST_ROWS]) {
    int count = 0;
    for (uint64_t rest = block->seeing; rest; rest &= rest - 1) {
        rows[count++] = __builtin_ctzll(rest);
    }
    return count;
}

#define score_keys LS_VARIANT(score_keys)
#define sum_values LS_VARIANT(sum_values)

/* The first pass. It sets the rows' queries, and the tops and `spoiled` of their sums for the share's keys. */
void score_keys(const struct share *share);

/* The second pass. It sets the rows' numerators and the weights of their sums, under the tops that those hold. */
void sum_values(const struct share *share);

#endif
