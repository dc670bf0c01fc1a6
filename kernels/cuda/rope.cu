/* rope. The arithmetic is in kernels/numerics/rope.h.
 * Split   a thread for each item, which finds its places and its frequency while earlier kernels still run. */
#include "kernels/cuda/launch.cuh"

constexpr int THREADS = 128;

static __global__ void __launch_bounds__(THREADS) rope_kernel(ticket job, const __grid_constant__ ls_rope_args args) {
    admit_next_kernel();
    const int64_t item = static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x;
    const ls_rope_place place = ls_rope_locate(&args, ls_min(item, ls_rope_items(&args) - 1));
    if (args.angles.divisors) {
        prefetch_line(args.angles.divisors + (place.turns ? place.pair : 0));
    }
    await_earlier_kernels(job);
    if (item < ls_rope_items(&args) && !ls_rope_apply(&args, &place)) {
        job.trace->bad_index = job.tag;
    }
}

int ls_cuda_rope(const ls_rope_args *args, const ls_launch *how) {
    return launch<rope_kernel>(how, {ls_ceil_div(ls_rope_items(args), THREADS), THREADS}, *args);
}
