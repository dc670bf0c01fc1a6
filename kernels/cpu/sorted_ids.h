/* The cohorts and routes of a routed product, laid out in scratch as on a GPU. */
#ifndef LS_CPU_SORTED_IDS_H
#define LS_CPU_SORTED_IDS_H

#include "kernels/numerics/matmul.h"

static inline int ls_expert_at(const struct ls_matmul_args *args, int column) {
    return ls_expert_of(&args->experts, ls_column_at(&args->experts, &args->activations.x, column));
}

static inline void ls_sort_columns(const struct ls_matmul_args *args, struct ls_cohort *cohorts, int32_t *routes) {
    int32_t next[LS_MOST_EXPERTS] = {0}; /* an expert's count, then its next place */
    memset(cohorts, 0, (size_t)args->cohorts * sizeof *cohorts);
    memset(routes, -1, (size_t)args->routes * sizeof *routes);
    for (int column = 0; column < args->tokens; column++) {
        next[ls_expert_at(args, column)]++;
    }
    for (int expert = 0, place = 0; expert < ls_expert_count(&args->experts); expert++) {
        const int count = next[expert];
        for (int done = 0; done < count; done += args->tile.tokens) {
            *cohorts++ = (struct ls_cohort){expert, place + done, (int)ls_min(count - done, args->tile.tokens), 0};
        }
        next[expert] = place;
        place += (int)ls_round_up(count, LS_RUN_ALIGNMENT);
    }
    for (int column = 0; column < args->tokens; column++) {
        routes[next[ls_expert_at(args, column)]++] = column;
    }
}

static inline void ls_route(const struct ls_matmul_args *args, char *scratch) {
    struct ls_cohort *cohorts = (struct ls_cohort *)(scratch + args->cohorts_at);
    if (args->dispatch == LS_SORTED) {
        ls_sort_columns(args, cohorts, (int32_t *)(scratch + args->routes_at));
    }
    for (int column = 0; args->dispatch == LS_UNSORTED && column < args->tokens; column++) {
        cohorts[column] = (struct ls_cohort){ls_expert_at(args, column), column, 1, 0};
    }
}

#endif
