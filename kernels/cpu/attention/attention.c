/* Deals attention's tiles to the threads. Where tiles are few, as in decoding, their keys are split too. */
#include "kernels/cpu/attention/share.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

enum {
    SHARES_PER_THREAD = 4,
    SPLIT_BLOCKS = 4,      /* the fewest that repay a split */
    SCORE_BYTES = 4 << 20, /* a tile has fewer rows if its scores would take more */
    FEWEST_ROWS = 4,
};

/* The memory has a slot for each thread, or with splits for each share. */
struct job {
    const struct ls_attention_args *args;
    int rows, splits;
    int64_t tiles, slot_bytes;
    char *memory;
    atomic_llong *next_tile;
};

static struct share share_at(const struct job *job, const struct ls_launch_config *how, int64_t number, int64_t slot) {
    struct share share = {.args = job->args, .how = how, .splits = job->splits};
    share.split = (int)ls_peel(&number, job->splits);
    share.at = ls_query_tile_at(job->args, job->rows, number);
    share.row_count = (int)ls_min(ls_attention_rows(job->args) - share.at.first_row, job->rows);
    share.rows = (struct share_row *)(job->memory + slot * job->slot_bytes);
    share.blocks = (char *)(share.rows + job->rows);
    return share;
}

static void write_results(const struct share *share) {
    for (struct share_row *row = share->rows; row < share->rows + share->row_count; row++) {
        row->sums.weight += ls_sink_weight(&row->sums, ls_sink_score(share->args, row->query.head));
        const struct ls_result_scale scale = ls_result_scale_for(&row->sums);
        for (int64_t i = 0; i < share->args->v.ne[0]; i++) {
            row->query.dst[i] = ls_attention_result(row->numerators[i], scale);
        }
    }
}

static int whole_tiles_task(const void *opaque, const struct ls_launch_config *how, int64_t slot, int64_t end) {
    (void)end;
    const struct job *job = opaque;
    for (int64_t tile; (tile = atomic_fetch_add(job->next_tile, 1)) < job->tiles;) {
        const struct share share = share_at(job, how, tile, slot);
        score_keys(&share);
        sum_values(&share);
        write_results(&share);
    }
    return 0;
}

static int score_task(const void *job, const struct ls_launch_config *how, int64_t first, int64_t end) {
    for (int64_t number = first; number < end; number++) {
        const struct share share = share_at(job, how, number, number);
        score_keys(&share);
    }
    return 0;
}

static int sum_task(const void *job, const struct ls_launch_config *how, int64_t first, int64_t end) {
    for (int64_t number = first; number < end; number++) {
        const struct share share = share_at(job, how, number, number);
        sum_values(&share);
    }
    return 0;
}

static struct share_row *row_of_split(const struct job *job, const struct share *first, int split, int row) {
    return (struct share_row *)((char *)&first->rows[row] + split * job->slot_bytes);
}

static void agree_on_tops(const struct job *job, const struct share *first) {
    for (int r = 0; r < first->row_count; r++) {
        struct ls_row_sums sums = first->rows[r].sums;
        for (int split = 1; split < job->splits; split++) {
            const struct ls_row_sums *other = &row_of_split(job, first, split, r)->sums;
            sums.weight_top = (int)ls_max(sums.weight_top, other->weight_top);
            sums.value_top = (int)ls_max(sums.value_top, other->value_top);
            sums.spoiled |= other->spoiled;
        }
        for (int split = 0; split < job->splits; split++) {
            row_of_split(job, first, split, r)->sums = sums;
        }
    }
}

static int merge_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct job *job = opaque;
    const int64_t size = job->args->v.ne[0];
    for (int64_t number = first * job->splits; number < end * job->splits; number += job->splits) {
        const struct share share = share_at(job, how, number, number);
        for (int r = 0; r < share.row_count; r++) {
            for (int split = 1; split < job->splits; split++) {
                const struct share_row *other = row_of_split(job, &share, split, r);
                share.rows[r].sums.weight += other->sums.weight;
                for (int64_t i = 0; i < size; i++) {
                    share.rows[r].numerators[i] += other->numerators[i];
                }
            }
        }
        write_results(&share);
    }
    return 0;
}

/* None of the tasks can fail. */
static void run_splits(const struct job *job, const struct ls_launch_config *how) {
    const int64_t shares = job->tiles * job->splits;
    ls_pool_run(score_task, job, how, shares, 1);
    for (int64_t number = 0; number < shares; number += job->splits) {
        const struct share first = share_at(job, how, number, number);
        agree_on_tops(job, &first);
    }
    ls_pool_run(sum_task, job, how, shares, 1);
    ls_pool_run(merge_task, job, how, job->tiles, 1);
}

int LS_VARIANT(attention)(const struct ls_attention_args *args, const struct ls_launch_config *how) {
    const int64_t blocks = ls_ceil_div(args->k.ne[1], BLOCK_KEYS);
    const int64_t fitting = SCORE_BYTES / ((blocks + 1) * (int64_t)sizeof(float[BLOCK_KEYS][FEWEST_ROWS]));
    const int64_t most_rows = ls_min(ls_max(fitting, 1) * FEWEST_ROWS, MOST_ROWS);
    atomic_llong next_tile = 0;
    struct job job = {.args = args, .rows = (int)ls_min(ls_attention_rows(args), most_rows), .next_tile = &next_tile};
    job.tiles = ls_attention_tiles(args, job.rows);
    const int64_t wanted = how->sm_count > 1 ? ls_ceil_div((int64_t)SHARES_PER_THREAD * how->sm_count, job.tiles) : 1;
    job.splits = (int)ls_max(ls_min(wanted, blocks / SPLIT_BLOCKS), 1);
    job.slot_bytes =
        job.rows * (int64_t)sizeof(struct share_row) + ls_ceil_div(blocks, job.splits) * scored_block_bytes(job.rows);
    const int64_t slots = job.splits > 1 ? job.tiles * job.splits : ls_min(how->sm_count, job.tiles);
    void *memory = NULL;
    if (posix_memalign(&memory, _Alignof(struct share_row), (size_t)(slots * job.slot_bytes))) {
        return ENOMEM;
    }
    job.memory = memory;
    if (job.splits > 1) {
        run_splits(&job, how);
    } else {
        ls_pool_run(whole_tiles_task, &job, how, slots, 1);
    }
    free(memory);
    return 0;
}
