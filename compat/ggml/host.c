#include "compat/ggml/host.h"

#include <string.h>

struct ls_host ls_host;

enum ls_type ls_match_type(int number) {
#define TYPE_NAME(name, host, ...) host,
    static const char *const names[] = {LS_TYPES(TYPE_NAME)};
    for (int type = 0; type < LS_TYPE_UNKNOWN; type++) {
        if (strcmp(ls_host.type_name(number), names[type]) == 0 &&
            ls_host.type_size(number) == (size_t)ls_block_bytes(type) &&
            ls_host.block_size(number) == ls_block_elements(type)) {
            return (enum ls_type)type;
        }
    }
    return LS_TYPE_UNKNOWN;
}

int ls_host_use_count(const struct gg_graph *graph, const struct gg_tensor *tensor) {
    for (size_t probe = 0; graph->use_counts && probe < graph->slots; probe++) {
        const size_t slot = (((uintptr_t)tensor >> 4) + probe) % graph->slots;
        if (!(graph->slot_used[slot / 32] >> slot % 32 & 1)) {
            break;
        }
        if (graph->slot_keys[slot] == tensor) {
            return graph->use_counts[slot];
        }
    }
    return -1;
}
