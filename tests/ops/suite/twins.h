/* Twins: the same question put another way. */
#ifndef LS_TESTS_TWINS_H
#define LS_TESTS_TWINS_H

#include "tests/ops/suite/problem.h"

enum { SHARED = -1, NO_CELL = -1 };

/* Which dimension counts tokens: in a node, and in each source. A SHARED source has none. */
struct token_dims {
    int node;
    int src[5];
};

/* A node with the op, parameters and sources of another, and memory of its own. */
tensor *node_like(struct problem *p, const tensor *node, const int64_t ne[4]);

/* A contiguous leaf with the elements of an input, or of a view of one. */
tensor *leaf_from(struct problem *p, const tensor *view);

/* The node for one token, its sources copied into leaves of their own. */
tensor *node_for_token(struct problem *p, tensor *node, struct token_dims dims, int64_t token);

struct twin *add_twin(struct problem *p, enum check check, tensor *result, tensor *expected, const char *label,
                      int64_t number);

/* Adds a twin for each token of a small batch. A large batch gets them for its ends, its middle and the edges of
 * its tiles. Outside test mode it adds none. */
void add_alone_twins(struct problem *p, tensor *node, struct token_dims dims);

/* A new arrangement of a dimension: cell i takes old cell from[i], or filler where that is NO_CELL. */
struct arrangement {
    int64_t *from;
    int64_t count;
};
enum filler { FILL_JUNK, FILL_ZERO, FILL_MASKED };

/* `count` cells among `padding` new ones, at random or in their old order. The caller frees `from`. */
struct arrangement arrange(struct problem *p, int64_t count, int64_t padding, bool shuffled);

/* A contiguous leaf holding t with dimension 0 or 1 rearranged. */
tensor *rearranged(struct problem *p, const tensor *t, int dim, struct arrangement cells, enum filler filler);

#endif
