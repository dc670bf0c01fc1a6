/* rope. The arithmetic is in kernels/numerics/rope.h.
 * Split   a thread for each item, which computes its addresses and its frequency before pdl_wait.
 *         Four heads that are normalised have as many runs as pairs, so each of their threads also sums one run. */
#include "kernels/cuda/common/launch.cuh"

constexpr int PLAIN_THREADS = 128;
constexpr int NORM_THREADS = LS_LONGEST_NORMED_HEAD / 2;
static_assert(2 * LS_ROPE_HEADS == LS_NORM_RUN, "a run for each pair");

/* The whole block calls it, and has read all its heads when it returns. A warp's items are all of one job, or none of
 * them is normalised. */
DEVICE void normalise(const ls_rope_place &place, bool exists, float (&x)[LS_ROPE_HEADS][2]) {
    __shared__ float halves[NORM_THREADS / WARP]; /* the longest heads take two warps */
    __shared__ float factors[NORM_THREADS];       /* of the head whose run the thread has summed */
    const ls_rope_job &job = *place.job;
    const bool wanted = job.normalises && exists;
    const int runs = static_cast<int>(job.src.ne[0]) / LS_NORM_RUN;
    const float gains[2] = {ls_rope_gain(&job, place.members[0]), ls_rope_gain(&job, place.members[1])};
    float squares = 0.0F;
    if (wanted) {
        const float *head = reinterpret_cast<const float *>(ls_rope_head(&place, place.pair >> (__ffs(runs) - 1)));
        squares = ls_run_squares(head + (place.pair & (runs - 1)) * LS_NORM_RUN);
#pragma unroll
        for (int distance = 1; distance < WARP; distance *= 2) {
            const float other = __shfl_xor_sync(ALL_LANES, squares, distance);
            squares += distance < runs ? other : 0.0F;
        }
        if (lane_index() == 0) {
            halves[threadIdx.x / WARP] = squares;
        }
    }
    __syncthreads();
    if (wanted) {
        squares += runs > WARP ? halves[threadIdx.x / WARP ^ 1] : 0.0F;
        factors[threadIdx.x] = ls_norm_factor(squares, job.src.ne[0], job.eps);
    }
    __syncthreads();
#pragma unroll
    for (int h = 0; wanted && h < LS_ROPE_HEADS; h++) {
        const float factor = factors[threadIdx.x - place.pair + h * runs];
        x[h][0] = x[h][0] * factor * gains[0];
        x[h][1] = x[h][1] * factor * gains[1];
    }
}

template <bool NORMALISES>
static __global__ void __launch_bounds__(NORMALISES ? NORM_THREADS : PLAIN_THREADS)
    rope_kernel(kernel_context ctx, const __grid_constant__ ls_rope_args args) {
    pdl_trigger();
    const int64_t item = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    const bool exists = item < ls_rope_items(&args);
    const ls_rope_place place = ls_rope_locate(&args, ls_min(item, ls_rope_items(&args) - 1));
    if (args.angles.divisors) {
        prefetch_l2(args.angles.divisors + (place.turns ? place.pair : 0));
    }
    if (NORMALISES && place.job->gain) {
        prefetch_l2(place.job->gain + 2 * place.pair);
    }
    pdl_wait(ctx);
    bool is_valid = true;
    if constexpr (NORMALISES) {
        float x[LS_ROPE_HEADS][2] = {};
        if (exists) {
            ls_rope_load(&place, LS_F32, x);
        }
        if (place.turns) {
            prefetch_l1(args.angles.positions + place.token);
        }
        normalise(place, exists, x);
        is_valid = !exists || (place.job->dst.type == LS_F32 ? ls_rope_finish(&args, &place, LS_F32, x)
                                                             : ls_rope_finish(&args, &place, LS_F16, x));
    } else if (exists) {
        is_valid = ls_rope_apply(&args, &place);
    }
    if (!is_valid) {
        ctx.trace->bad_index = ctx.tag;
    }
}

int ls_cuda_rope(const ls_rope_args *args, const ls_launch_config *how) {
    const bool normalises = args->jobs[0].normalises; /* such jobs come first */
    const int threads = normalises ? NORM_THREADS : PLAIN_THREADS;
    const grid_shape shape = {ls_ceil_div(ls_rope_items(args), threads), threads};
    return normalises ? launch<rope_kernel<true>>(how, shape, *args) : launch<rope_kernel<false>>(how, shape, *args);
}
