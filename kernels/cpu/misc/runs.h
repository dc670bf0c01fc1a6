/* Deals the elements of a view to the threads in runs, each of which lies within a row. */
#ifndef LS_CPU_MISC_RUNS_H
#define LS_CPU_MISC_RUNS_H

#include "kernels/cpu/misc/floats.h"

enum { LONGEST_RUN = 1024 };

/* Does `count` elements from `at`. Returns false for an index out of range. */
typedef bool ls_run(const void *args, struct ls_index at, int64_t count);

#define ls_for_runs LS_VARIANT(for_runs)

/* A thread takes runs of up to `width` from neighbouring rows in turn, so that a narrow width suits a transposition. */
int ls_for_runs(ls_run *run, const void *args, const struct ls_launch_config *how, const struct ls_view *view,
                int64_t width);

LS_FN char *row_of(const struct ls_view *view, struct ls_index at) {
    return ls_row_at(view, at.i[1], at.i[2], at.i[3]);
}

LS_FN const float *read_run(const struct ls_view *view, struct ls_index at, int64_t count, float *room) {
    return ls_read_floats(view, NULL, row_of(view, at), at.i[0], count, room);
}

LS_FN void write_run(const struct ls_view *view, struct ls_index at, int64_t count, const float *values) {
    ls_write_floats(view, row_of(view, at), at.i[0], count, values);
}

#endif
