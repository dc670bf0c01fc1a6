/* The expert tiles and sorted ids of a routed product, laid out in scratch as on a GPU. */
#ifndef LS_CPU_SORTED_IDS_H
#define LS_CPU_SORTED_IDS_H

#include "kernels/numerics/matmul.h"

static inline int ls_expert_at(const struct ls_matmul_args *args, int column) {
    return ls_expert_of(&args->experts, ls_column_at(&args->experts, &args->activations.x, column));
}

static inline void ls_sort_columns(const struct ls_matmul_args *args, struct ls_expert_tile *expert_tiles,
                                   int32_t *sorted_ids) {
    int32_t next[LS_MOST_EXPERTS] = {0}; /* an expert's count, then its next slot */
    memset(expert_tiles, 0, (size_t)args->expert_tiles * sizeof *expert_tiles);
    memset(sorted_ids, -1, (size_t)args->sorted_ids * sizeof *sorted_ids);
    for (int column = 0; column < args->tokens; column++) {
        next[ls_expert_at(args, column)]++;
    }
    for (int expert = 0, slot = 0; expert < ls_expert_count(&args->experts); expert++) {
        const int count = next[expert];
        for (int done = 0; done < count; done += args->tile.tokens) {
            *expert_tiles++ =
                (struct ls_expert_tile){expert, slot + done, (int)ls_min(count - done, args->tile.tokens), 0};
        }
        next[expert] = slot;
        slot += (int)ls_round_up(count, LS_EXPERT_ALIGNMENT);
    }
    for (int column = 0; column < args->tokens; column++) {
        sorted_ids[next[ls_expert_at(args, column)]++] = column;
    }
}

static inline void ls_make_expert_tiles(const struct ls_matmul_args *args, char *scratch) {
    struct ls_expert_tile *expert_tiles = (struct ls_expert_tile *)(scratch + args->expert_tiles_at);
    if (args->dispatch == LS_SORTED) {
        ls_sort_columns(args, expert_tiles, (int32_t *)(scratch + args->sorted_ids_at));
    }
    for (int column = 0; args->dispatch == LS_UNSORTED && column < args->tokens; column++) {
        expert_tiles[column] = (struct ls_expert_tile){ls_expert_at(args, column), column, 1, 0};
    }
}

#endif
