#include "compat/ggml/marks.h"

/* A set of marks is an address in here, which no other backend's use of the field can equal. */
static char sets[LS_MARKS_END];

static uintptr_t marks_of(const struct gg_tensor *node) {
    const uintptr_t marks = (uintptr_t)node->extra - (uintptr_t)sets;
    return marks < LS_MARKS_END ? marks : 0;
}

void ls_mark(const struct gg_tensor *node, enum ls_mark mark) {
    if (!node->extra || marks_of(node)) {
        ((struct gg_tensor *)node)->extra = &sets[marks_of(node) | mark];
    }
}

bool ls_has_mark(const struct gg_tensor *node, enum ls_mark mark) {
    return marks_of(node) & mark;
}
