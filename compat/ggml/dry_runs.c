#include "compat/ggml/dry_runs.h"

#include "compat/ggml/host.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_LAYERS = 512, MOST_STEPS_TO_A_NAME = 64 };

static _Thread_local struct dry_runs {
    bool last;
    bool shares_layers;                    /* under --split-mode tensor the host asks every device about each */
    struct gg_device *layers[MOST_LAYERS]; /* NULL where no pin has shown it */
} dry_runs;

void ls_begin_dry_runs(void) {
    dry_runs = (struct dry_runs){.last = true};
}

void ls_end_dry_runs(void) {
    dry_runs.last = false;
}

bool ls_in_dry_run(void) {
    return dry_runs.last;
}

static const struct gg_tensor *first_computed_source(const struct gg_tensor *node) {
    for (int i = 0; i < GG_MAX_SOURCES; i++) {
        if (node->src[i] && node->src[i]->src[0] && !gg_buffer_of(node->src[i])) {
            return node->src[i];
        }
    }
    return NULL;
}

/* llama.cpp names a node of layer 3 as in "norm-3". One without such a name counts with its source. */
static struct gg_device **layer_of(const struct gg_tensor *node) {
    for (int steps = 0; node && steps < MOST_STEPS_TO_A_NAME; steps++, node = first_computed_source(node)) {
        const char *dash = strrchr(node->name, '-');
        const long layer = dash && dash[1] >= '0' && dash[1] <= '9' ? strtol(dash + 1, NULL, 10) : MOST_LAYERS;
        if (layer < MOST_LAYERS) {
            return &dry_runs.layers[layer];
        }
    }
    return NULL;
}

/* The node is in no graph yet. */
bool ls_is_pin(const struct gg_tensor *node) {
    return !(node->flags & GG_FLAG_COMPUTE) && (strncmp(node->name, "norm-", strlen("norm-")) == 0 ||
                                                strncmp(node->name, "l_last-", strlen("l_last-")) == 0);
}

void ls_note_pin(struct gg_device *device, const struct gg_tensor *node) {
    struct gg_device **layer = dry_runs.last && ls_is_pin(node) ? layer_of(node) : NULL;
    if (layer) {
        dry_runs.shares_layers |= *layer && *layer != device;
        *layer = device;
    }
}

bool ls_is_tried_out(const struct gg_tensor *node) {
    static const char *const fused[] = {"FLASH_ATTN_EXT", "GATED_DELTA_NET", "LIGHTNING_INDEXER", "TOP_K_MASK",
                                        "DSV4_HC_PRE",    "DSV4_HC_COMB",    "DSV4_HC_POST"};
    for (size_t i = 0; dry_runs.last && i < sizeof fused / sizeof fused[0]; i++) {
        if (strcmp(ls_host.op_name(node), fused[i]) == 0) {
            return !gg_buffer_of(node);
        }
    }
    return false;
}

bool ls_is_tried_elsewhere(const struct gg_device *device, const struct gg_tensor *node) {
    struct gg_device **layer = ls_is_tried_out(node) && !dry_runs.shares_layers ? layer_of(node) : NULL;
    return layer && *layer && *layer != device && (*layer)->vtable.supports_op(*layer, node);
}
