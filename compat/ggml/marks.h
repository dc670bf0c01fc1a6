/* What the plugin remembers about a node while the host's scheduler places it. The marks are kept in the field that
 * ggml leaves to backends, so they end with the graph. */
#ifndef LS_COMPAT_GGML_MARKS_H
#define LS_COMPAT_GGML_MARKS_H

#include "compat/ggml/abi.h"

enum ls_mark {
    LS_MARK_WEIGHTS = 1,  /* its first operand was weights, before the scheduler could put a copy in their place */
    LS_MARK_PASSED = 2,   /* the ACCEL device or the CPU has let a card have it first */
    LS_MARK_ON_ACCEL = 4, /* it is in a split of the ACCEL device */
    LS_MARK_WINDOWS = 8,  /* its first operand came from an IM2COL, before the scheduler could replace it */
    LS_MARK_WANTED = 16,  /* it reads only a graph's inputs, and a card has accepted it */
    LS_MARKS_END = 32,
};

void ls_mark(const struct gg_tensor *node, enum ls_mark mark);
bool ls_has_mark(const struct gg_tensor *node, enum ls_mark mark);

#endif
