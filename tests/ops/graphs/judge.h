/* Holds the nodes of random graphs to the op suite's oracle, with a tolerance that suits any operands. */
#ifndef LS_TESTS_GRAPHS_JUDGE_H
#define LS_TESTS_GRAPHS_JUDGE_H

#include <stdint.h>

/* What the nodes so far were like. */
struct census {
    int64_t nodes;
    int64_t strided;    /* with a source or a result that is not contiguous */
    int64_t broadcast;  /* arithmetic with a smaller second operand */
    int64_t in_place;   /* written into another tensor's memory */
    int64_t empty;      /* with no elements */
    int64_t from_empty; /* with elements, and a source that has none */
    int64_t unjudged;   /* with a source that is huge or not finite, which leaves only the bit checks */
};
extern struct census census;

#endif
