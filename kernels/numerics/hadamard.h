/* hadamard: prepares a head for a quantized cache. It may do all that rope does, then applies Walsh-Hadamard
 * transforms, and stores the head in any type that a cache can have. Alone, it is a MUL_MAT with ggml's hint.
 * Takes   the jobs of rope, with f32 heads of up to 4,096 elements. One item is a head, which lanes share.
 * Sums    elements are scaled by 1 / sqrt(n) first. Then (a, b) becomes (a + b, a - b) at distances 1, 2, 4, ... */
#ifndef LS_NUMERICS_HADAMARD_H
#define LS_NUMERICS_HADAMARD_H

#include "kernels/numerics/quantize.h"
#include "kernels/numerics/rope.h"
#include "kernels/numerics/team.h"

enum { LS_HADAMARD_MAX_SIZE = 4096 };

#ifdef __CUDA_ARCH__
#define LS_JOIN_LANES() __syncwarp()
#else
#define LS_JOIN_LANES() (void)0
#endif

struct ls_head {
    const struct ls_rope_job *job;
    const char *from;
    char *to; /* in cell 0 */
    int64_t token;
    float scale;
};

LS_FN float ls_hadamard_scale(const struct ls_rope_job *job) {
    return job->hadamard ? 1.0F / sqrtf((float)job->hadamard) : 1.0F;
}

LS_FN struct ls_head ls_head_at(const struct ls_rope_args *args, int64_t item) {
    struct ls_head head;
    head.job = ls_rope_job_of(args, &item);
    const struct ls_index at = ls_unravel(&head.job->src, 1, item);
    head.from = ls_row_at(&head.job->src, at.i[1], at.i[2], at.i[3]);
    head.to = ls_row_at(&head.job->dst, at.i[1], 0, at.i[3]);
    head.token = at.i[2];
    head.scale = ls_hadamard_scale(head.job);
    return head;
}

LS_FN float ls_head_factor(const struct ls_head *head, float *room, int lane, int lanes) {
    const int64_t size = head->job->src.ne[0];
    const struct ls_team warp = {lane, lanes};
    for (int64_t run = lane; run < size / LS_NORM_RUN; run += lanes) {
        room[run] = ls_run_squares((const float *)head->from + run * LS_NORM_RUN);
    }
    const int runs = (int)size / LS_NORM_RUN;
    float squares = ls_warp_sum_in_pairs(room, runs, warp);
    if (runs > LS_WARP_MEMBERS) {
        squares += ls_warp_sum_in_pairs(room + LS_WARP_MEMBERS, runs - LS_WARP_MEMBERS, warp);
    }
    LS_JOIN_LANES();
    return ls_norm_factor(squares, size, head->job->eps);
}

/* On a GPU, the distances that lie within a warp, for a head of whole warps. Returns the next distance. */
LS_FN int ls_hadamard_among_lanes(float *x, int size, int length, int lane) {
#ifdef __CUDA_ARCH__
    enum { BATCH = 4 };
    if (length < LS_WARP_MEMBERS || size % LS_WARP_MEMBERS) {
        return 1;
    }
    LS_UNROLL(1)
    for (int first = lane; first < size; first += BATCH * LS_WARP_MEMBERS) {
        LS_UNROLL(BATCH)
        for (int at = first; at < first + BATCH * LS_WARP_MEMBERS; at += LS_WARP_MEMBERS) {
            float mine = at < size ? x[at] : 0.0F;
            LS_ACROSS_WARP(mine, other + (lane & distance ? -mine : mine))
            if (at < size) {
                x[at] = mine;
            }
        }
    }
    LS_JOIN_LANES();
    return LS_WARP_MEMBERS;
#else
    (void)x, (void)size, (void)length, (void)lane;
    return 1;
#endif
}

/* `x` has room for the head. Returns false for a cell out of range. */
LS_FN bool ls_hadamard_head(const struct ls_rope_args *args, const struct ls_head *head, float *x, int lane,
                            int lanes) {
    const struct ls_rope_job *job = head->job;
    const int size = (int)job->src.ne[0];
    const int type = (int)job->dst.type;
    const int64_t cell = ls_rope_cell(job, head->token);
    const float factor = job->normalises ? ls_head_factor(head, x, lane, lanes) : 1.0F;
    LS_UNROLL(1)
    for (int pair = lane; pair < size / 2; pair += lanes) {
        const int at[2] = {ls_rope_member(args, job, pair, 0), ls_rope_member(args, job, pair, 1)};
        float two[2];
        for (int i = 0; i < 2; i++) {
            two[i] = ((const float *)head->from)[at[i]] * factor * ls_rope_gain(job, at[i]);
        }
        if (2 * pair < job->rotated) {
            ls_rope_rotate(ls_rope_angle(args, ls_rope_frequency(args, pair), pair, head->token), two);
        }
        x[at[0]] = ls_rope_scaled(job, two[0]) * head->scale;
        x[at[1]] = ls_rope_scaled(job, two[1]) * head->scale;
    }
    LS_JOIN_LANES();
    LS_UNROLL(1)
    for (int distance = ls_hadamard_among_lanes(x, size, (int)job->hadamard, lane); distance < job->hadamard;
         distance *= 2) {
        LS_UNROLL(1)
        for (int pair = lane; pair < size / 2; pair += lanes) {
            const int first = pair + (pair & -distance);
            const float a = x[first];
            const float b = x[first + distance];
            x[first] = a + b;
            x[first + distance] = a - b;
        }
        LS_JOIN_LANES();
    }
    if (cell < 0 || cell >= job->dst.ne[2]) {
        return false;
    }
    char *to = head->to + cell * job->dst.nb[2];
    const int bytes = (int)job->dst.nb[0];
    if (ls_is_float(type)) {
        LS_UNROLL(1)
        for (int i = lane; i < size; i += lanes) {
            ls_store_float(type, to + (int64_t)i * bytes, x[i]);
        }
        return true;
    }
    const int shares = lanes < 8 ? 1 : 8;
    LS_UNROLL(1)
    for (int64_t block = lane / shares; block < size / LS_GROUP; block += lanes / shares) {
        ls_quantize(type, x + block * LS_GROUP, to + block * bytes, bytes, lane % shares, shares);
    }
    return true;
}

#endif
