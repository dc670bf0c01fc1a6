#include "compat/ggml/types.h"

#include "compat/ggml/codebooks.h"

#include <stdatomic.h>

enum { CACHED_TYPES = 256 };

enum ls_type ls_host_type(const struct gg_tensor *tensor) {
    /* The host does not say how many types it has, so each is bound when a tensor first shows it. */
    static atomic_uchar bound[CACHED_TYPES]; /* the type plus one */
    if (tensor->type < 0 || tensor->type >= CACHED_TYPES) {
        return LS_TYPE_UNKNOWN;
    }
    int known = atomic_load_explicit(&bound[tensor->type], memory_order_relaxed);
    if (!known) {
        const enum ls_type type = ls_match_type(tensor->type);
        known = (int)(ls_has_codebook(ls_codebook_of(type)) ? type : LS_TYPE_UNKNOWN) + 1;
        atomic_store_explicit(&bound[tensor->type], (unsigned char)known, memory_order_relaxed);
    }
    return (enum ls_type)(known - 1);
}
