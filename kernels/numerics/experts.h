/* Which matrix and which activations each column of a product takes.
 * The columns are the result's rows, numbered through. The matrices are experts that ids choose, or a stack that is
 * stretched over the result's outer dimensions. */
#ifndef LS_NUMERICS_EXPERTS_H
#define LS_NUMERICS_EXPERTS_H

#include "kernels/numerics/view.h"

struct ls_experts {
    const char *ids;   /* NULL, or an i32 for each column */
    int64_t id_nb[2];  /* bytes between the ids of a token, and between tokens */
    int64_t ne[3];     /* the result's outer dimensions */
    int64_t stacks[2]; /* the outer dimensions of the matrices */
    int64_t skips;     /* an id of -1 names no expert, and its column is zeros */
};

/* A column without an expert goes through the kernels with matrix 0, and its results are then replaced. */
enum ls_id_kind { LS_ID_EXPERT, LS_ID_SKIPPED, LS_ID_OUT_OF_RANGE };

struct ls_column {
    int64_t matrix[2];
    const char *activations;
    enum ls_id_kind id_kind;
};

LS_FN int64_t ls_expert_count(const struct ls_experts *experts) {
    return experts->stacks[0] * experts->stacks[1];
}

LS_FN const int32_t *ls_id_at(const struct ls_experts *experts, int64_t choice, int64_t token) {
    return (const int32_t *)(experts->ids + choice * experts->id_nb[0] + token * experts->id_nb[1]);
}

/* All of a column but what its id says. *id is where that is, or NULL. */
LS_FN struct ls_column ls_locate_column(const struct ls_experts *experts, const struct ls_view *activations,
                                        int64_t number, const int32_t **id) {
    const int64_t choice = ls_peel(&number, experts->ne[0]);
    const int64_t plane = ls_peel(&number, experts->ne[1]);
    const char *row = ls_row_at(activations, ls_wrap(choice, activations->ne[1]), plane, number);
    struct ls_column column = {{0, 0}, row, LS_ID_EXPERT};
    *id = experts->ids ? ls_id_at(experts, choice, plane) : NULL;
    if (!experts->ids && ls_expert_count(experts) > 1) {
        column.matrix[0] = plane * experts->stacks[0];
        column.matrix[1] = number * experts->stacks[1];
        ls_peel(&column.matrix[0], experts->ne[1]);
        ls_peel(&column.matrix[1], experts->ne[2]);
    }
    return column;
}

LS_FN bool ls_is_expert(const struct ls_experts *experts, int32_t id) {
    return id >= 0 && id < ls_expert_count(experts);
}

LS_FN enum ls_id_kind ls_kind_of_id(const struct ls_experts *experts, int32_t id) {
    return ls_is_expert(experts, id) ? LS_ID_EXPERT : id == -1 && experts->skips ? LS_ID_SKIPPED : LS_ID_OUT_OF_RANGE;
}

LS_FN struct ls_column ls_column_at(const struct ls_experts *experts, const struct ls_view *activations,
                                    int64_t number) {
    const int32_t *id = NULL;
    struct ls_column column = ls_locate_column(experts, activations, number, &id);
    if (id) {
        column.id_kind = ls_kind_of_id(experts, *id);
        column.matrix[0] = column.id_kind == LS_ID_EXPERT ? *id : 0;
    }
    return column;
}

/* Its place among matrices that are contiguous. */
LS_FN int ls_expert_of(const struct ls_experts *experts, struct ls_column column) {
    return (int)(column.matrix[1] * experts->stacks[0] + column.matrix[0]);
}

#endif
