#include "backend/digest.h"

#include "compat/ggml/host.h"

#include <stdlib.h>
#include <string.h>

enum {
    WORDS = offsetof(struct gg_tensor, name) / sizeof(uint64_t),
    LANES = 4, /* so that the multiplications do not wait for each other: the GPU is idle now */
    LINE = 64,
    FETCH_AHEAD = 8,
    NEAR_NODES = 16,
};
_Static_assert(WORDS % (2 * LANES) == 0, "every lane takes whole pairs");

static uint64_t mixed(uint64_t lane, uint64_t first, uint64_t second) {
    const __uint128_t product = (__uint128_t)(first ^ 0x9E3779B97F4A7C15U) * (second ^ lane ^ 0xD1B54A32D192ED03U);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static uint64_t word_of(const struct gg_tensor *tensor, size_t index) {
    uint64_t word = 0;
    memcpy(&word, (const char *)tensor + index * sizeof word, sizeof word);
    return word;
}

static uint64_t digest_of(const struct gg_tensor *const *tensors, size_t count) {
    uint64_t lanes[LANES] = {0};
    for (size_t i = 0; i < count; i++) {
        for (size_t at = 0; i + FETCH_AHEAD < count && at <= WORDS * sizeof(uint64_t); at += LINE) {
            __builtin_prefetch((const char *)tensors[i + FETCH_AHEAD] + at);
        }
        for (size_t pair = 0; pair < WORDS / 2; pair += LANES) {
            for (size_t lane = 0; lane < LANES; lane++) {
                const size_t first = 2 * (pair + lane);
                lanes[lane] = mixed(lanes[lane], word_of(tensors[i], first), word_of(tensors[i], first + 1));
            }
        }
    }
    return mixed(mixed(count, lanes[0], lanes[1]), lanes[2], lanes[3]);
}

uint64_t ls_digest_of_nodes(const struct gg_graph *graph) {
    return digest_of((const struct gg_tensor *const *)graph->nodes, (size_t)graph->n_nodes);
}

/* The nodes' readers in other splits, the marks that they got while they were placed, and what the sources are views of. */
static uint64_t digest_of_surroundings(const struct ls_digest *digest, const struct gg_graph *graph) {
    uint64_t all = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        all = mixed(all, (uint64_t)ls_host_use_count(graph, graph->nodes[i]), (uintptr_t)graph->nodes[i]->extra);
    }
    for (size_t i = 0; i < digest->source_count; i++) {
        const struct gg_tensor *owner = digest->sources[i]->view_src;
        all = owner ? mixed(all, digest_of(&owner, 1), i) : all;
    }
    return all;
}

static bool is_just_before(const struct gg_graph *graph, int node, const struct gg_tensor *source) {
    for (int i = node - 1; i >= 0 && i >= node - NEAR_NODES; i--) {
        if (graph->nodes[i] == source) {
            return true;
        }
    }
    return false;
}

bool ls_take_digest(struct ls_digest *digest, const struct gg_graph *graph, uint64_t of_nodes) {
    const size_t most = (size_t)graph->n_nodes * GG_MAX_SOURCES;
    digest->uid = 0;
    if (digest->capacity < most) {
        free((void *)digest->sources);
        digest->sources = (const struct gg_tensor **)malloc(most * sizeof(void *));
        digest->capacity = digest->sources ? most : 0;
        if (!digest->sources) {
            return false;
        }
    }
    if (!graph->uid) {
        return true;
    }
    digest->source_count = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        /* There can be gaps, as before the sinks of a softmax with no mask. */
        for (int s = 0; s < GG_MAX_SOURCES; s++) {
            const struct gg_tensor *source = graph->nodes[i]->src[s];
            if (source && !is_just_before(graph, i, source)) {
                digest->sources[digest->source_count++] = source;
            }
        }
    }
    digest->uid = graph->uid;
    digest->of_nodes = of_nodes;
    digest->of_sources = digest_of(digest->sources, digest->source_count);
    digest->of_surroundings = digest_of_surroundings(digest, graph);
    return true;
}

/* The nodes come first: unless they are the same, the sources may be gone. */
bool ls_digest_fits(struct ls_digest *digest, const struct gg_graph *graph, uint64_t of_nodes) {
    const bool fits = graph->uid && digest->uid && digest->of_nodes == of_nodes &&
                      digest->of_sources == digest_of(digest->sources, digest->source_count) &&
                      (digest->uid == graph->uid || digest->of_surroundings == digest_of_surroundings(digest, graph));
    if (fits) {
        digest->uid = graph->uid;
    }
    return fits;
}
