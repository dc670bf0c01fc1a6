/* rope and hadamard, a head at a time. The heads of a token share its angles. */
#include "kernels/cpu/misc/floats.h"
#include "kernels/cpu/reference/reference.h"
#include "kernels/cpu/rows.h"

enum { GRAIN_ELEMENTS = 8192, MOST_PAIRS = 1 << LS_ROPE_POWERS };

struct job {
    const struct ls_rope_args *args;
    int64_t ends[LS_ROPE_JOBS]; /* of the heads, numbered through */
};

/* What is known so far: the frequencies of the first pairs, and the angles of fewer for one token. */
struct angles {
    int frequency_count, count;
    int64_t token;
    double frequencies[MOST_PAIRS];
    float sines[MOST_PAIRS], cosines[MOST_PAIRS];
};

static void find_angles(const struct ls_rope_args *args, int64_t token, int pairs, struct angles *angles) {
    for (; angles->frequency_count < pairs; angles->frequency_count++) {
        angles->frequencies[angles->frequency_count] = ls_rope_frequency(args, angles->frequency_count);
    }
    int pair = angles->token == token ? angles->count : 0;
    for (; pair < pairs; pair++) {
        const struct ls_angle angle = ls_rope_angle(args, angles->frequencies[pair], pair, token);
        angles->sines[pair] = angle.sine;
        angles->cosines[pair] = angle.cosine;
    }
    angles->token = token;
    angles->count = pair;
}

LS_FN void rotate(const struct angles *angles, int64_t pairs, int64_t step, int64_t apart, float *x) {
#pragma omp simd
    for (int64_t pair = 0; pair < pairs; pair++) {
        const float first = x[pair * step];
        const float second = x[pair * step + apart];
        x[pair * step] = fmaf(first, angles->cosines[pair], -(second * angles->sines[pair]));
        x[pair * step + apart] = fmaf(first, angles->sines[pair], second * angles->cosines[pair]);
    }
}

/* Each step takes neighbours, and puts their sums in the first half and their differences in the second. So the next
 * step's neighbours were twice as far apart at first, and after the last step all are back in order. */
static float *transform(int64_t length, int64_t size, float *x, float *other) {
    for (int64_t distance = 1; distance < length; distance *= 2) {
        for (int64_t first = 0; first < size; first += length) {
#pragma omp simd
            for (int64_t i = 0; i < length / 2; i++) {
                other[first + i] = x[first + 2 * i] + x[first + 2 * i + 1];
                other[first + length / 2 + i] = x[first + 2 * i] - x[first + 2 * i + 1];
            }
        }
        float *done = other;
        other = x;
        x = done;
    }
    return x;
}

static void read_head(const struct ls_rope_job *job, const char *from, float *x) {
    const struct ls_normed_rows rows = {
        .x = job->src, .gain = job->gain, .eps = job->eps, .normalise = job->normalises};
    const float *given = ls_read_floats(&job->src, NULL, from, 0, job->src.ne[0], x);
    const float factor = ls_row_factor(&rows, given);
#pragma omp simd
    for (int64_t i = 0; i < rows.x.ne[0]; i++) {
        x[i] = given[i] * factor;
    }
    for (int64_t i = 0; rows.gain && i < rows.x.ne[0]; i++) {
        x[i] *= rows.gain[i];
    }
}

static void write_head(const struct ls_view *dst, char *to, int64_t size, const float *x) {
    if (ls_is_float((int)dst->type)) {
        ls_write_floats(dst, to, 0, size, x);
        return;
    }
    for (int64_t block = 0; block < size / LS_GROUP; block++) {
        if (dst->type == LS_Q8_0) { /* the usual type, as a constant */
            ls_quantize(LS_Q8_0, x + block * LS_GROUP, to + block * dst->nb[0], LS_Q8_0_BYTES, 0, 1);
        } else {
            ls_quantize((int)dst->type, x + block * LS_GROUP, to + block * dst->nb[0], (int)dst->nb[0], 0, 1);
        }
    }
}

/* Returns false for a cell out of range. */
static bool take_head(const struct ls_rope_args *args, const struct ls_rope_job *job, struct ls_index at,
                      struct angles *angles) {
    _Alignas(64) float room[2][LS_HADAMARD_MAX_SIZE];
    float *x = room[0];
    const int64_t size = job->src.ne[0];
    const int64_t cell = ls_rope_cell(job, at.i[2]);
    const int pairs = job->rotated / 2;
    if (cell < 0 || cell >= job->dst.ne[2]) {
        return false;
    }
    read_head(job, ls_element(&job->src, at), x);
    find_angles(args, at.i[2], pairs, angles);
    if (args->angles.split_halves) {
        rotate(angles, pairs, 1, pairs, x + args->angles.offset);
    } else {
        rotate(angles, pairs, 2, 1, x + args->angles.offset);
    }
    for (int64_t i = 0; job->scales && i < size; i++) {
        x[i] = fmaf(x[i], job->scale, job->bias);
    }
    if (job->hadamard) {
        const float scale = 1.0F / sqrtf((float)job->hadamard);
        for (int64_t i = 0; i < size; i++) {
            x[i] *= scale;
        }
        x = transform(job->hadamard, size, x, room[1]);
    }
    write_head(&job->dst, ls_row_at(&job->dst, at.i[1], cell, at.i[3]), size, x);
    return true;
}

static int heads_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct job *all = opaque;
    struct angles angles;
    angles.frequency_count = angles.count = 0;
    angles.token = 0;
    for (int64_t head = first; head < end; head++) {
        const int which = (head >= all->ends[0]) + (head >= all->ends[1]) + (head >= all->ends[2]);
        const struct ls_rope_job *job = &all->args->jobs[which];
        if (!take_head(all->args, job, ls_unravel(&job->src, 1, head - (which ? all->ends[which - 1] : 0)), &angles)) {
            ls_report_bad_index(how);
        }
    }
    return 0;
}

int LS_VARIANT(hadamard)(const struct ls_rope_args *args, const struct ls_launch_config *how) {
    struct job all = {.args = args};
    int64_t heads = 0;
    for (int i = 0; i < LS_ROPE_JOBS; i++) {
        heads += ls_rows(&args->jobs[i].src);
        all.ends[i] = heads;
    }
    return ls_pool_run(heads_task, &all, how, heads, GRAIN_ELEMENTS / args->jobs[0].src.ne[0]);
}

/* A job of rope is one of hadamard without a transform. */
int LS_VARIANT(rope)(const struct ls_rope_args *args, const struct ls_launch_config *how) {
    for (int i = 0; i < LS_ROPE_JOBS; i++) {
        if (args->jobs[i].src.ne[0] > LS_HADAMARD_MAX_SIZE) {
            return ls_reference_rope(args, how);
        }
    }
    return LS_VARIANT(hadamard)(args, how);
}
