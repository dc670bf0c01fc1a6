/* hadamard, for the jobs that heads.cu does not take. The arithmetic is in kernels/numerics/hadamard.h.
 * Split   a warp for each head, which it keeps in shared memory. */
#include "kernels/cuda/misc/heads.cuh"

constexpr int WARPS = 4;
static_assert(WARPS * LS_HADAMARD_MAX_SIZE * sizeof(float) <= LS_LEAST_SHARED, "the heads must fit every GPU");

static __global__ void __launch_bounds__(WARPS *WARP)
    hadamard_kernel(kernel_context ctx, const __grid_constant__ ls_rope_args args, int longest) {
    extern __shared__ float heads[];
    pdl_trigger();
    const int64_t item = static_cast<int64_t>(blockIdx.x) * WARPS + warp_index();
    const ls_head head = ls_head_at(&args, ls_min(item, ls_rope_items(&args) - 1));
    if (args.angles.divisors && lane_index() * WARP * 2 < head.job->rotated) {
        prefetch_l2(args.angles.divisors + lane_index() * WARP);
    }
    pdl_wait(ctx);
    if (item >= ls_rope_items(&args)) {
        return;
    }
    if (lane_index() * WARP < head.job->src.ne[0]) { /* the whole head is prefetched at once */
        prefetch_l1(head.from + lane_index() * WARP * sizeof(float));
    }
    if (head.job->rotated) {
        prefetch_l1(args.angles.positions + head.token);
    }
    if (!ls_hadamard_head(&args, &head, heads + warp_index() * longest, lane_index(), WARP)) {
        ctx.trace->bad_index = ctx.tag;
    }
}

int ls_cuda_hadamard(const ls_rope_args *args, const ls_launch_config *how) {
    if (are_heads_in_runs(*args)) {
        return launch_heads(*args, how);
    }
    int longest = 0;
    for (const ls_rope_job &job : args->jobs) {
        longest = static_cast<int>(ls_max(longest, job.src.ne[0]));
    }
    const int shared_bytes = WARPS * longest * static_cast<int>(sizeof(float));
    return launch<hadamard_kernel>(how, {ls_ceil_div(ls_rope_items(args), WARPS), WARPS * WARP, shared_bytes}, *args,
                                   longest);
}
