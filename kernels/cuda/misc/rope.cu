/* rope, for the jobs that heads.cu does not take. The arithmetic is in kernels/numerics/rope.h.
 * Split   a thread for each item. */
#include "kernels/cuda/misc/heads.cuh"
#include "kernels/cuda/misc/items.cuh"

ITEM_KERNEL(rope)

int ls_cuda_rope(const ls_rope_args *args, const ls_launch_config *how) {
    return are_heads_in_runs(*args) ? launch_heads(*args, how) : launch_rope_items(args, how);
}
