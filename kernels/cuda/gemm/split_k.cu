/* matmul's last kernel where several blocks shared a tile: adds the pieces that they left in scratch.
 * Split   a block for each 8 tokens of a tile, with the threads of the block that summed them. */
#include "kernels/cuda/gemm/tile_job.cuh"

static __global__ void adding_kernel(ticket job, const __grid_constant__ ls_matmul_args args,
                                     const __grid_constant__ job_layout layout, bool rehearses) {
    admit_next_kernel();
    const int groups = args.tile.tokens / GROUP_TOKENS;
    const int group = static_cast<int>(blockIdx.x) & (groups - 1);
    const int threads = static_cast<int>(blockDim.x);
    const tile_job work(args, job, layout, blockIdx.x / groups * args.splits);
    const slab rows(args, layout.tiles, work.row_tile, args.tile.rows, warp_index());
    const float4 *pieces = work.sums_in_scratch(args, job, layout) + group * threads;
    rehearse_and_run(job, rehearses, [&](bool real) {
        const slab_results<4> results(args, job, rows, work.cohort.first + group * GROUP_TOKENS,
                                      real ? work.cohort.count - group * GROUP_TOKENS : 0);
        const auto inputs = results.load();
        float total[4];
        add_pieces(total, pieces, groups * threads, real ? layout.pieces : 0);
        results.store(args.gate, total, inputs);
    });
}

int launch_adding_pieces(const ls_matmul_args &args, const ls_launch *how) {
    const job_layout layout = lay_out_jobs(args, 1);
    const grid_shape shape = {layout.jobs / args.splits * (args.tile.tokens / GROUP_TOKENS),
                              args.tile.rows / SLAB_ROWS * WARP};
    return launch<adding_kernel>(how, shape, args, layout, overlaps(how));
}
