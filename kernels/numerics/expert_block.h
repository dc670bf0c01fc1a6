/* expert_block: a layer of experts for a few tokens, up to their weighted sum, with the bits of the nodes that it
 * stands for.
 *
 *   [residual = x + addend];  router, route;  hidden = unit(gate(normed), up(normed));  outputs = down(hidden)
 *
 * Takes   the routed experts, whose gate and up products may have the biases of expert_bias.h, and perhaps a shared
 *         expert. The logits and the hidden values lie in scratch, and so do the normed rows if nothing else reads them. */
#ifndef LS_NUMERICS_EXPERT_BLOCK_H
#define LS_NUMERICS_EXPERT_BLOCK_H

#include "kernels/numerics/matmul.h"
#include "kernels/numerics/route.h"
#include "kernels/numerics/router.h"

enum { LS_EXPERT_PRODUCTS = 4 };

/* The gate and the up product with their unit, or the down product. */
struct ls_expert_product {
    const char *weights[2]; /* gate and up, or down and NULL */
    const float *biases[2]; /* of gate and up, or NULL */
    float *dst;             /* of a down product */
    int64_t hidden_at;      /* in scratch */
    int type, k, rows, row_bytes;
    int is_shared;
    int gate;               /* the unit without biases */
    float steepness, limit; /* of the unit with biases */
    float refining_peak;
    /* From compat/tiles/expert_block.c. */
    int pitch;       /* of the rows in a stage */
    int stage_tiles; /* the most warp tiles in a stage */
    int per_k_block; /* the reciprocal of a row's K blocks, in fixed point */
};

/* A block's shared memory: the stages, and the activations of an expert tile. A stage has its weights, and then the
 * values of their K blocks. */
struct ls_expert_memory {
    int stages, stage_bytes, values_at, activations_at, bytes;
    int flying; /* the most stages that are on their way */
    int width;  /* the most columns of an expert tile */
};

struct ls_expert_block_args {
    struct ls_router_args router; /* a result without data lies in scratch */
    const float *addend;          /* NULL, or what is first added to the router's rows */
    float *residual;              /* and where that sum goes */
    struct ls_route_args route;
    struct ls_expert_product products[LS_EXPERT_PRODUCTS]; /* every gate and up product comes before any down product */
    const int8_t *codebooks;
    int product_count;
    int keeps_ids; /* a later node reads them; if none does, their memory may be an output's */
    /* The rest come from compat/tiles/expert_block.c. */
    int loader;
    struct ls_expert_memory memory;
    /* Offsets into scratch. What the blocks of a GPU wait for lies before the logits. Only the CPU needs the last two. */
    int64_t logits_at, normed_at, residual_at, up_at, matmul_at;
};

LS_FN bool ls_is_down(const struct ls_expert_product *product) {
    return !product->weights[1];
}

LS_FN int ls_product_columns(const struct ls_expert_block_args *args, const struct ls_expert_product *product) {
    return (int)args->route.tokens * (product->is_shared ? 1 : args->route.used);
}

/* Gives the router and the route their places in scratch. */
LS_FN struct ls_expert_block_args ls_place_expert_block(const struct ls_expert_block_args *args, char *scratch) {
    struct ls_expert_block_args placed = *args;
    if (!placed.router.norm.dst.data) {
        placed.router.norm.dst.data = placed.router.product.b.data = scratch + args->normed_at;
    }
    placed.router.product.dst.data = scratch + args->logits_at;
    placed.route.logits = (const float *)(scratch + args->logits_at);
    return placed;
}

#endif
