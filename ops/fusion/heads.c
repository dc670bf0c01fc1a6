/* Fusion of what lies between a layer's projections and its attention. Up to four jobs, each
 *     [norm [gain]]  [rope]  [scale]  [Hadamard transform]  [concat with another]  [write to a cache]
 * become one launch, however the host has interleaved their nodes. */
#include "ops/fusion/fusion.h"

/* The memory that one job touches. */
struct footprint {
    const struct gg_tensor *writes, *reads, *cells, *gain;
    const struct gg_tensor *joined; /* NULL, or the concat of which it writes one part of each head */
};

struct jobs {
    struct ls_rope_args *args;
    struct footprint footprints[LS_ROPE_JOBS];
    const struct gg_tensor *rope; /* the first, whose angles all share */
    int count;
};

static bool same_angles(const struct gg_tensor *a, const struct gg_tensor *b) {
    return a->op == b->op && a->src[1] == b->src[1] && a->src[2] == b->src[2] &&
           memcmp(a->op_params, b->op_params, sizeof a->op_params) == 0;
}

static bool is_cache_write(const struct ls_launch *launch) {
    const struct ls_copy_args *args = &launch->args.copy;
    const int type = (int)args->dst.type;
    return launch->kernel == LS_KERNEL_copy && args->mode == LS_COPY_SCATTER && args->src.type == LS_F32 &&
           args->src.nb[0] == sizeof(float) && (type == LS_F16 || type == LS_BF16 || ls_can_quantize(type)) &&
           args->dst.nb[0] == ls_block_bytes(type) && args->src.ne[0] % 2 == 0 &&
           args->src.ne[2] * args->src.ne[3] == 1 && args->index.nb[0] == ls_block_bytes((int)args->index.type);
}

/* The job whose result only this operand reads, or -1. */
static int job_behind(const struct ls_window *window, const struct jobs *jobs, const struct gg_tensor *operand) {
    for (int i = 0; i < jobs->count; i++) {
        if (!jobs->footprints[i].cells && !jobs->footprints[i].joined &&
            ls_is_only_reader(window, jobs->footprints[i].writes, operand)) {
            return i;
        }
    }
    return -1;
}

/* Rows of floats, cut into heads of `size`. */
static struct ls_view as_heads(char *data, const struct ls_view *rows, int64_t size) {
    return (struct ls_view){.data = data,
                            .ne = {size, rows->ne[0] / size, rows->ne[1], 1},
                            .nb = {rows->nb[0], rows->nb[0] * size, rows->nb[1], 0},
                            .type = rows->type};
}

/* Sends a job's tokens to the cache rows of a write. */
static void redirect(struct ls_rope_job *job, const struct ls_copy_args *write) {
    const int64_t blocks = job->src.ne[0] / ls_block_elements((int)write->dst.type);
    job->dst = (struct ls_view){.data = write->dst.data,
                                .ne = {job->src.ne[0], job->src.ne[1], write->dst.ne[1], 1},
                                .nb = {write->dst.nb[0], write->dst.nb[0] * blocks, write->dst.nb[1], 0},
                                .type = write->dst.type};
    job->cells = write->index.data;
    job->cell_type = (int)write->index.type;
}

/* Sends both parts of a concat to the cache. Returns false if the write is not of one. */
static bool take_joined_write(const struct ls_window *window, struct jobs *jobs, int at) {
    const struct gg_tensor *node = window->nodes[at];
    const struct ls_copy_args *write = &window->launches[at].args.copy;
    const int64_t block = ls_block_elements((int)write->dst.type);
    bool found = false;
    for (int i = 0; i < jobs->count; i++) {
        struct footprint *footprint = &jobs->footprints[i];
        struct ls_rope_job *job = &jobs->args->jobs[i];
        const struct gg_tensor *joined = footprint->joined;
        if (!joined || footprint->cells || !ls_is_only_reader(window, joined, node->src[0]) || joined->ne[3] != 1 ||
            joined->ne[0] * joined->ne[1] != write->src.ne[0] || joined->ne[0] % block ||
            joined->src[0]->ne[0] % block) {
            continue;
        }
        const int64_t first = (job->dst.data - (char *)joined->data) / (int64_t)sizeof(float);
        redirect(job, write);
        job->dst.data += first / block * write->dst.nb[0];
        job->dst.nb[1] = joined->ne[0] / block * write->dst.nb[0];
        footprint->writes = node;
        footprint->cells = node->src[1];
        found = true;
    }
    return found;
}

static bool take_write(const struct ls_window *window, struct jobs *jobs, int at) {
    const struct gg_tensor *node = window->nodes[at];
    const struct ls_copy_args *write = &window->launches[at].args.copy;
    const int64_t length = write->src.ne[0];
    const int64_t grain = ls_max(ls_block_elements((int)write->dst.type), 2);
    const int behind = job_behind(window, jobs, node->src[0]);
    if (behind < 0 && jobs->count == LS_ROPE_JOBS) {
        return false;
    }
    const int which = behind < 0 ? jobs->count : behind;
    struct ls_rope_job *job = &jobs->args->jobs[which];
    const int64_t size = job->src.ne[0];
    if (behind < 0) {
        /* As many heads as one item of rope takes, or for the other kernel as many blocks as a warp does. */
        const int64_t wanted = grain == 2 ? length / LS_ROPE_HEADS : 4 * grain;
        job->src =
            as_heads(write->src.data, &write->src, wanted % grain || !wanted || length % wanted ? grain : wanted);
        jobs->footprints[jobs->count++].reads = node->src[0];
    } else if (size % grain == 0 && length % size == 0 && !job->rotated && !job->normalises &&
               ls_is_dense_f32(jobs->footprints[which].reads)) {
        job->src = as_heads(job->src.data, &write->src, size);
    } else if (size % grain || size * job->src.ne[1] != length || job->src.ne[3] != 1) {
        return false;
    }
    redirect(job, write);
    jobs->footprints[which].writes = node;
    jobs->footprints[which].cells = node->src[1];
    return true;
}

static bool take_hadamard(const struct ls_window *window, struct jobs *jobs, int at) {
    const struct gg_tensor *node = window->nodes[at];
    const struct ls_rope_job *alone = &window->launches[at].args.hadamard.jobs[0];
    const int behind = job_behind(window, jobs, node->src[1]);
    if (behind >= 0) {
        struct ls_rope_job *job = &jobs->args->jobs[behind];
        if (job->hadamard || job->src.ne[0] % alone->hadamard || !ls_is_dense_f32(node)) {
            return false;
        }
        job->hadamard = alone->hadamard;
        job->dst.data = node->data;
        jobs->footprints[behind].writes = node;
    } else if (jobs->count < LS_ROPE_JOBS) {
        jobs->args->jobs[jobs->count] = *alone;
        jobs->footprints[jobs->count++] = (struct footprint){.writes = node, .reads = node->src[1]};
    } else {
        return false;
    }
    return true;
}

/* Returns how many nodes it took. */
static int take_norm(const struct ls_window *window, struct jobs *jobs, int at) {
    const struct ls_window rest = ls_window_from(window, at);
    struct ls_normed_rows rows = rest.launches->args.norm.rows;
    if (jobs->count == LS_ROPE_JOBS || rows.x.ne[0] % LS_NORM_RUN || rows.x.ne[0] > LS_LONGEST_NORMED_HEAD) {
        return 0;
    }
    const int taken = ls_take_gain(&rest, &rows);
    const struct gg_tensor *result = rest.nodes[taken - 1];
    jobs->args->jobs[jobs->count] = (struct ls_rope_job){
        .dst = ls_view_of(result), .src = rows.x, .gain = rows.gain, .normalises = 1, .eps = rows.eps};
    jobs->footprints[jobs->count++] =
        (struct footprint){.writes = result, .reads = rest.nodes[0]->src[0], .gain = rows.gain ? result->src[1] : NULL};
    return taken;
}

/* The job that `node` goes on from, head for head, if it has come no further than its rotation. Or NULL. */
static struct ls_rope_job *continued_job(const struct ls_window *window, struct jobs *jobs,
                                         const struct gg_tensor *node) {
    const int behind = job_behind(window, jobs, node->src[0]);
    struct ls_rope_job *job = behind < 0 ? NULL : &jobs->args->jobs[behind];
    if (!job || job->scales || job->hadamard || !ls_is_dense_f32(node) ||
        memcmp(job->src.ne, node->ne, sizeof node->ne) != 0) {
        return NULL;
    }
    job->dst = ls_view_of(node);
    jobs->footprints[behind].writes = node;
    return job;
}

static bool take_rope(const struct ls_window *window, struct jobs *jobs, int at) {
    const struct gg_tensor *node = window->nodes[at];
    const struct ls_rope_args *alone = &window->launches[at].args.rope;
    if (jobs->rope && !same_angles(jobs->rope, node)) {
        return false;
    }
    jobs->rope = node;
    jobs->args->angles = alone->angles;
    struct ls_rope_job *job = continued_job(window, jobs, node);
    if (job) {
        const bool is_first = !job->rotated;
        job->rotated = alone->jobs[0].rotated;
        return is_first;
    }
    if (jobs->count == LS_ROPE_JOBS) {
        return false;
    }
    jobs->args->jobs[jobs->count] = alone->jobs[0];
    jobs->footprints[jobs->count++] = (struct footprint){.writes = node, .reads = node->src[0]};
    return true;
}

static bool take_scale(const struct ls_window *window, struct jobs *jobs, int at) {
    const struct ls_binary_args *binary = &window->launches[at].args.binary;
    struct ls_rope_job *job = binary->combine == LS_AFFINE ? continued_job(window, jobs, window->nodes[at]) : NULL;
    if (job) {
        job->scales = 1;
        job->scale = binary->scale;
        job->bias = binary->bias;
    }
    return job;
}

/* Gives a job the shape of `heads`. The host norms a token's only head as a row of a matrix. */
static bool take_shape(struct ls_rope_job *job, const struct gg_tensor *heads) {
    struct ls_view *src = &job->src;
    if (!job->rotated && src->ne[2] * src->ne[3] == 1 && ls_has_shape(heads, src->ne[0], 1, src->ne[1], 1)) {
        memcpy(src->ne, heads->ne, sizeof src->ne);
        src->nb[2] = src->nb[1];
    }
    return !job->hadamard && memcmp(src->ne, heads->ne, sizeof src->ne) == 0;
}

/* Each half of a concat along the heads is the result of a job, or becomes a job that only copies. A job keeps no
 * NaN's payload, so it copies only a product's result, which has none. */
static bool take_concat(const struct ls_window *window, struct jobs *jobs, int at) {
    const struct gg_tensor *node = window->nodes[at];
    if (!ls_is_op(node, "CONCAT") || node->op_params[0] != 0 || !ls_is_dense_f32(node)) {
        return false;
    }
    for (int i = 0; i < 2; i++) {
        const struct gg_tensor *part = node->src[i];
        int which = job_behind(window, jobs, part);
        if (which < 0) {
            if (jobs->count == LS_ROPE_JOBS || !ls_is_op(ls_owner_of(part), "MUL_MAT") ||
                !ls_has_rows_of(part, LS_F32) || part->ne[0] % 2 || !part->ne[0] ||
                part->ne[0] > LS_HADAMARD_MAX_SIZE) {
                return false;
            }
            which = jobs->count++;
            jobs->args->jobs[which].src = ls_view_of(part);
            jobs->footprints[which].reads = part;
        }
        struct ls_rope_job *job = &jobs->args->jobs[which];
        if (!take_shape(job, part)) {
            return false;
        }
        job->dst = ls_view_of(node);
        job->dst.ne[0] = part->ne[0];
        job->dst.data += i * node->src[0]->ne[0] * (int64_t)sizeof(float);
        jobs->footprints[which].writes = jobs->footprints[which].joined = node;
    }
    return true;
}

/* Returns how many nodes it took. With 0, the jobs are spoiled. */
static int take_next(const struct ls_window *window, struct jobs *jobs, int at) {
    switch (window->launches[at].kernel) {
    case LS_KERNEL_norm: return take_norm(window, jobs, at);
    case LS_KERNEL_rope: return take_rope(window, jobs, at);
    case LS_KERNEL_binary: return take_scale(window, jobs, at);
    case LS_KERNEL_hadamard: return take_hadamard(window, jobs, at);
    case LS_KERNEL_place: return take_concat(window, jobs, at);
    default:
        return is_cache_write(&window->launches[at]) &&
               (take_joined_write(window, jobs, at) || take_write(window, jobs, at));
    }
}

/* A head is read whole before it is written, so a job may work in place, in whatever shape. A cache
 * puts the heads elsewhere. */
static bool overwrites_itself(const struct footprint *job) {
    if (job->cells) {
        return ls_overlap(job->writes, job->reads);
    }
    return ls_overlap_partly(job->writes, job->reads) &&
           !(job->writes->data == job->reads->data && ls_is_dense_f32(job->writes) && ls_is_dense_f32(job->reads));
}

/* Jobs run in any order, so none may write what another one touches. */
static bool are_independent(const struct jobs *jobs) {
    const struct footprint *all = jobs->footprints;
    for (int i = 0; i < jobs->count; i++) {
        const struct gg_tensor *writes = all[i].writes;
        if (overwrites_itself(&all[i]) ||
            (jobs->rope && (ls_overlap(writes, jobs->rope->src[1]) || ls_overlap(writes, jobs->rope->src[2])))) {
            return false;
        }
        for (int j = 0; j < jobs->count; j++) {
            if (ls_overlap(writes, all[j].cells) || ls_overlap(writes, all[j].gain) ||
                (j != i && ((ls_overlap(writes, all[j].writes) && !(all[i].joined && all[i].joined == all[j].joined)) ||
                            ls_overlap(writes, all[j].reads)))) {
                return false;
            }
        }
    }
    return true;
}

/* Whether a job reads what another was to compute on its way, which is then never written. */
static bool reads_a_taken_node(const struct ls_window *window, const struct jobs *jobs, int taken) {
    for (int i = 0; i < 2 * jobs->count; i++) {
        const struct gg_tensor *reads = i % 2 ? jobs->footprints[i / 2].gain : jobs->footprints[i / 2].reads;
        for (int at = 0; reads && at < taken; at++) {
            if (window->nodes[at] == reads || window->nodes[at] == reads->view_src) {
                return true;
            }
        }
    }
    return false;
}

/* Only hadamard normalises, transforms and quantizes. Returns -1 if it is needed and cannot take some job. */
static int kernel_for(const struct jobs *jobs) {
    bool needed = false;
    bool able = true;
    for (const struct ls_rope_job *job = jobs->args->jobs; job < jobs->args->jobs + jobs->count; job++) {
        needed |= job->hadamard || ls_is_quantized((int)job->dst.type) || job->normalises;
        able &= job->src.type == LS_F32 && job->src.nb[0] == sizeof(float) && job->src.ne[0] <= LS_HADAMARD_MAX_SIZE;
    }
    return !needed ? LS_KERNEL_rope : able ? LS_KERNEL_hadamard : -1;
}

static bool is_given(const struct ls_window *window, const struct gg_tensor *tensor) {
    return !tensor || ls_is_constant(window, tensor);
}

static bool is_prefetchable(const struct ls_window *window, const struct jobs *jobs) {
    bool is = !jobs->rope || (is_given(window, jobs->rope->src[1]) && is_given(window, jobs->rope->src[2]));
    for (int i = 0; i < jobs->count; i++) {
        is = is && is_given(window, jobs->footprints[i].cells) && is_given(window, jobs->footprints[i].gain);
    }
    return is;
}

/* Takes the longest run of nodes that can be one launch. */
int ls_fuse_heads(const struct ls_window *window, struct ls_launch *launch) {
    if (launch->kernel != LS_KERNEL_norm && launch->kernel != LS_KERNEL_rope && launch->kernel != LS_KERNEL_hadamard) {
        return 0;
    }
    struct ls_rope_args args;
    memset(&args, 0, sizeof args);
    memset(&launch->args, 0, sizeof launch->args);
    struct jobs jobs = {.args = &args};
    struct jobs kept = jobs;
    const struct ls_subject *subject = &window->launches[0].subject;
    int fused = 0;
    for (int taken = 0, more = 0; taken < window->count && (more = take_next(window, &jobs, taken));) {
        if (is_cache_write(&window->launches[taken])) {
            subject = &window->launches[taken].subject; /* a bad index is the write's fault */
        }
        const bool is_first = taken == 0;
        taken += more;
        const int kernel = kernel_for(&jobs);
        if (!is_first && kernel >= 0 && are_independent(&jobs) && !reads_a_taken_node(window, &jobs, taken)) {
            launch->kernel = kernel;
            memcpy(&launch->args.rope, &args, sizeof args);
            launch->subject = *subject;
            fused = taken;
            kept = jobs;
        }
    }
    launch->args.rope.is_prefetchable = fused && is_prefetchable(window, &kept);
    ls_count_head_items(launch);
    return fused;
}
