/* rope and hadamard, for heads that are made of aligned runs. The arithmetic is in kernels/numerics/hadamard.h.
 * Split   a block takes some heads of one job, for one token or a few. A thread has one run of 8 elements, and a head has a power
 *         of two of neighbouring threads. The block computes a token's angles once, before pdl_wait if it may.
 * Bound   by latency for a few tokens, and for many by memory. */
#include "kernels/cuda/misc/heads.cuh"

#include "kernels/cuda/common/rows.cuh"

constexpr int THREADS = 256;
constexpr int RESIDENT_BLOCKS = 3; /* on an SM */
constexpr int RUN = LS_NORM_RUN;
constexpr int LONG_SPAN = 8;         /* tokens that repay a block's start, once blocks are many */
constexpr int ANGLE_PITCH = RUN + 2; /* spreads the runs' angles over the banks */
static_assert(LS_LONGEST_NORMED_HEAD <= 2 * WARP * RUN, "a norm's sum takes at most two warps");

struct head_layout {
    int block_end[LS_ROPE_JOBS]; /* a running count */
    int lane_bits[LS_ROPE_JOBS]; /* the logarithm of a head's threads */
    int spans[LS_ROPE_JOBS];
    int span; /* the tokens of a block */
    bool warms_icache;
};

/* Dynamic shared memory has the angles. Little of it is left on an SM beside the GEMV. */
extern __shared__ float4 head_memory[];

LS_FN int angle_index(int pair) {
    return pair / RUN * ANGLE_PITCH + pair % RUN;
}

LS_FN int angles_of_token(const ls_rope_job &job) {
    return (job.rotated / 2 + RUN - 1) / RUN * ANGLE_PITCH;
}

DEVICE ls_angle *angles_at(const ls_rope_job &job, int token) {
    return reinterpret_cast<ls_angle *>(head_memory) + token * angles_of_token(job);
}

/* Halves that may lie in different warps meet in shared memory, behind the angles. */
LS_FN bool pairs_cross_warps(const ls_rope_job &job, const ls_rope_angles &angles) {
    return angles.split_halves && angles.offset + job.rotated > WARP * RUN;
}

/* One thread's run of a head. The whole block calls each method. */
struct head_run {
    const ls_rope_job &job;
    const ls_rope_angles &turning;
    const ls_angle *table; /* of the token */
    float4 *halves;
    int first; /* of its elements in the head */
    run_of_floats x;

    METHOD void normalise(bool exists, int lanes, const run_of_floats &gain) {
        float squares = combine_lanes<WARP>(ls_run_squares(x), lanes, [](float a, float b) { return a + b; });
        if (lanes > WARP) {
            __shared__ float of_warps[THREADS / WARP];
            if (lane_index() == 0) {
                of_warps[threadIdx.x / WARP] = squares;
            }
            __syncthreads();
            squares += of_warps[threadIdx.x / WARP ^ 1];
            __syncthreads(); /* the next token writes there */
        }
        const float factor = ls_norm_factor(exists ? squares : 1.0F, job.src.ne[0], job.eps);
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            x[i] = x[i] * factor * gain[i];
        }
    }

    METHOD void rotate_neighbours() {
        const int at = first - turning.offset;
        const bool turns = at >= 0 && at < job.rotated;
        alignas(16) ls_angle angles[RUN / 2];
        memcpy(angles, __builtin_assume_aligned(table + angle_index(turns ? at / 2 : 0), 16), sizeof angles);
#pragma unroll
        for (int i = 0; i < RUN; i += 2) {
            float pair[2] = {x[i], x[i + 1]};
            ls_rope_rotate(angles[i / 2], pair);
            x[i] = turns ? pair[0] : x[i];
            x[i + 1] = turns ? pair[1] : x[i + 1];
        }
    }

    METHOD void fetch_run(int thread, run_of_floats &other) const {
        if (pairs_cross_warps(job, turning)) {
            halves[threadIdx.x] = {x[0], x[1], x[2], x[3]};
            halves[THREADS + threadIdx.x] = {x[4], x[5], x[6], x[7]};
            __syncthreads();
            const float4 both[2] = {halves[thread], halves[THREADS + thread]};
            memcpy(other, both, sizeof other);
            __syncthreads(); /* the next token writes there */
            return;
        }
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            other[i] = __shfl_sync(ALL_LANES, x[i], thread % WARP);
        }
    }

    METHOD void rotate_halves() {
        const int at = first - turning.offset;
        const bool turns = at >= 0 && at < job.rotated;
        const int half = job.rotated / 2;
        const bool is_second = at >= half;
        const int partner = static_cast<int>(threadIdx.x) + (!turns ? 0 : is_second ? -half : half) / RUN;
        alignas(16) ls_angle angles[RUN];
        memcpy(angles, __builtin_assume_aligned(table + angle_index(turns ? at - is_second * half : 0), 16),
               sizeof angles);
        run_of_floats other;
        fetch_run(partner, other);
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            float pair[2] = {is_second ? other[i] : x[i], is_second ? x[i] : other[i]};
            ls_rope_rotate(angles[i], pair);
            x[i] = !turns ? x[i] : is_second ? pair[1] : pair[0];
        }
    }

    METHOD void transform(float scale) {
#pragma unroll
        for (float &value : x) {
            value *= scale;
        }
#pragma unroll
        for (int distance = 1; distance < RUN; distance *= 2) {
#pragma unroll
            for (int pair = 0; pair < RUN / 2; pair++) {
                const int low = pair + (pair & -distance);
                const float a = x[low];
                const float b = x[low + distance];
                x[low] = a + b;
                x[low + distance] = a - b;
            }
        }
#pragma unroll 1
        for (int distance = 1; distance * RUN < job.hadamard; distance *= 2) {
#pragma unroll
            for (float &value : x) {
                value = __shfl_xor_sync(ALL_LANES, value, distance) + (lane_index() & distance ? -value : value);
            }
        }
    }

    /* Four threads share a block of Q8_0. */
    METHOD void store_bytes(bool wanted, char *head) const {
        constexpr int LANES = LS_GROUP / RUN;
        float extreme = 0.0F;
#pragma unroll
        for (const float value : x) {
            extreme = fmaxf(extreme, fabsf(value));
        }
        const ls_coding coding = ls_coding_from(LS_Q8_0, ls_from_bits(largest_of_lanes<LANES>(ls_bits(extreme))), 0.0F,
                                                0.0F, largest_of_lanes<LANES>(largest_of_run(0, x)));
        auto *words = reinterpret_cast<uint16_t *>(head + first / LS_GROUP * ls_block_bytes(LS_Q8_0));
        store_if(wanted && first % LS_GROUP == 0, words, ls_to_f16(coding.scale));
#pragma unroll
        for (int i = 0; i < RUN; i += 2) {
            store_if(wanted, words + 1 + (first % LS_GROUP + i) / 2, ls_coded_bytes(&coding, x + i));
        }
    }

    METHOD void store_floats(bool wanted, char *head) {
        store_if(wanted && job.dst.type == LS_F16, head + first * sizeof(uint16_t),
                 uint4{pack_f16(x[0], x[1]), pack_f16(x[2], x[3]), pack_f16(x[4], x[5]), pack_f16(x[6], x[7])});
#pragma unroll
        for (float &value : x) {
            value = ls_canonical(value);
        }
        store_run(wanted && job.dst.type == LS_F32, reinterpret_cast<float *>(head) + first, x);
    }
};

/* Without FOR_BYTES, no job transforms or quantizes. */
template <bool FOR_BYTES>
static __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    heads_kernel(kernel_context ctx, const __grid_constant__ ls_rope_args args,
                 const __grid_constant__ head_layout layout) {
    pdl_trigger();
    const int block = static_cast<int>(blockIdx.x);
    const int own = static_cast<int>(threadIdx.x);
    const int which = (block >= layout.block_end[0]) + (block >= layout.block_end[1]) + (block >= layout.block_end[2]);
    const ls_rope_job &job = args.jobs[which];
    const int lane_bits = layout.lane_bits[which];
    int64_t item = block - (which ? layout.block_end[which - 1] : 0);
    const int64_t start = ls_peel(&item, layout.spans[which]) * layout.span;
    const int tokens = static_cast<int>(ls_min(job.src.ne[2] - start, layout.span));
    const int64_t stream = ls_peel(&item, job.src.ne[3]);
    const int64_t head = (item * THREADS + own) >> lane_bits;
    const int first = (own & ((1 << lane_bits) - 1)) * RUN;
    const int size = head < job.src.ne[1] ? static_cast<int>(job.src.ne[0]) : 0;
    const char *from = ls_row_at(&job.src, head, start, stream);
    char *to = ls_row_at(&job.dst, head, 0, stream);
    const float scale = FOR_BYTES ? ls_hadamard_scale(&job) : 1.0F;
    if (!args.is_prefetchable) {
        pdl_wait(ctx);
    }
    run_of_floats gain;
    load_run<true>(job.gain, first, job.gain ? size : 0, 1.0F, gain);
#pragma unroll 1
    for (int token = 0; token < tokens; token++) {
        const int pair = (own + token * 2 * WARP) % THREADS; /* the warps take turns */
        if (2 * pair < job.rotated) {
            angles_at(job, token)[angle_index(pair)] =
                ls_rope_angle(&args, ls_rope_frequency(&args, pair), pair, start + token);
        }
    }
    __syncthreads();
    /* Turn -1 warms the icache. */
#pragma unroll 1
    for (int turn = opaque(-layout.warms_icache); turn < tokens; turn++) {
        if (turn == 0) {
            pdl_wait(ctx);
        }
        const int token = max(turn, 0);
        const bool exists = turn >= 0 && size;
        head_run run{job, args.angles, angles_at(job, token), reinterpret_cast<float4 *>(angles_at(job, layout.span)),
                     first};
        load_run<true>(reinterpret_cast<const float *>(from + token * job.src.nb[2]), first, exists ? size : 0, 0.0F,
                       run.x);
        const int64_t cell = ls_rope_cell(&job, start + token);
        if (job.normalises) {
            run.normalise(exists, 1 << lane_bits, gain);
        }
        if (job.rotated) {
            args.angles.split_halves ? run.rotate_halves() : run.rotate_neighbours();
        }
        if (job.scales) {
#pragma unroll
            for (float &value : run.x) {
                value = ls_rope_scaled(&job, value);
            }
        }
        if (FOR_BYTES && job.hadamard) {
            run.transform(scale);
        }
        const bool is_valid = cell >= 0 && cell < job.dst.ne[2];
        const bool wanted = exists && is_valid && first < size;
        char *stored = to + cell * job.dst.nb[2];
        FOR_BYTES &&job.dst.type == LS_Q8_0 ? run.store_bytes(wanted, stored) : run.store_floats(wanted, stored);
        if (exists && !is_valid) {
            ctx.trace->bad_index = ctx.tag;
        }
    }
}

static bool is_job_in_runs(const ls_rope_job &job, const ls_rope_angles &angles) {
    const int type = static_cast<int>(job.dst.type);
    ls_view dst = job.dst;
    dst.ne[0] = job.src.ne[0];
    const bool can_store =
        type == LS_Q8_0 || ((type == LS_F32 || type == LS_F16) && is_in_runs(dst) && dst.nb[0] == ls_block_bytes(type));
    const bool can_turn = !job.rotated || (job.rotated % (angles.split_halves ? 2 * RUN : RUN) == 0 &&
                                           job.rotated <= 2 * THREADS && angles.offset % RUN == 0);
    return job.src.type == LS_F32 && job.src.nb[0] == sizeof(float) && is_in_runs(job.src) &&
           job.src.ne[0] <= THREADS * RUN && reinterpret_cast<uintptr_t>(job.gain) % sizeof(uint4) == 0 && can_store &&
           can_turn && job.hadamard % RUN == 0 && job.hadamard <= WARP * RUN;
}

bool are_heads_in_runs(const ls_rope_args &args) {
    bool are = ls_rope_items(&args) <= INT32_MAX; /* there are no more blocks than that */
    for (const ls_rope_job &job : args.jobs) {
        are &= !job.src.data || is_job_in_runs(job, args.angles);
    }
    return are;
}

static head_layout lay_out_blocks(const ls_rope_args &args, int span) {
    head_layout layout = {};
    layout.span = span;
    int64_t blocks = 0;
    for (int i = 0; i < LS_ROPE_JOBS; i++) {
        const ls_view &heads = args.jobs[i].src;
        layout.lane_bits[i] = lane_bits_for(heads.ne[0]);
        layout.spans[i] = static_cast<int>(ls_ceil_div(heads.ne[2], span));
        blocks += ls_ceil_div(heads.ne[1] << layout.lane_bits[i], THREADS) * layout.spans[i] * heads.ne[3];
        layout.block_end[i] = static_cast<int>(blocks);
    }
    return layout;
}

int launch_heads(const ls_rope_args &args, const ls_launch_config *how) {
    const int64_t most_blocks = lay_out_blocks(args, 1).block_end[LS_ROPE_JOBS - 1];
    const int64_t waves = ls_ceil_div(most_blocks, int64_t{RESIDENT_BLOCKS} * how->sm_count);
    head_layout layout = lay_out_blocks(args, static_cast<int>(ls_min(waves, LONG_SPAN)));
    layout.warms_icache = args.is_prefetchable && repays_warming(most_blocks, how);
    grid_shape shape = {layout.block_end[LS_ROPE_JOBS - 1], THREADS};
    bool for_bytes = false;
    for (const ls_rope_job &job : args.jobs) {
        const int angle_bytes = layout.span * angles_of_token(job) * static_cast<int>(sizeof(ls_angle));
        const int run_bytes = job.rotated && pairs_cross_warps(job, args.angles) ? THREADS * sizeof(run_of_floats) : 0;
        shape.shared_bytes = max(shape.shared_bytes, angle_bytes + run_bytes);
        for_bytes |= job.hadamard || job.dst.type == LS_Q8_0;
    }
    return for_bytes ? launch<heads_kernel<true>>(how, shape, args, layout)
                     : launch<heads_kernel<false>>(how, shape, args, layout);
}
