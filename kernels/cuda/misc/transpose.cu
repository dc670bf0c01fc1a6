/* Split   a block takes a square tile through shared memory, so that both its reads and its writes are coalesced.
 * Bound   by memory. */
#include "kernels/cuda/misc/transpose.cuh"

#include <utility>

constexpr int THREADS = 256;
constexpr int SIDE = 64;
constexpr int LINES_AT_ONCE = THREADS / SIDE;
constexpr int SHORTEST_SIDE = 16;

template <typename Element>
static __global__ void __launch_bounds__(THREADS)
    transpose_kernel(kernel_context ctx, const __grid_constant__ transposition job) {
    __shared__ uint32_t tile[SIDE][SIDE + 1];
    pdl_trigger();
    int64_t rest = blockIdx.x;
    ls_index corner;
    corner.i[0] = ls_peel(&rest, ls_ceil_div(job.dst.ne[0], SIDE)) * SIDE;
    corner.i[1] = ls_peel(&rest, ls_ceil_div(job.dst.ne[1], SIDE)) * SIDE;
    corner.i[2] = ls_peel(&rest, job.dst.ne[2]);
    corner.i[3] = rest;
    const int width = static_cast<int>(ls_min(job.dst.ne[0] - corner.i[0], SIDE));
    const int height = static_cast<int>(ls_min(job.dst.ne[1] - corner.i[1], SIDE));
    const int along = static_cast<int>(threadIdx.x) % SIDE;
    const int first = static_cast<int>(threadIdx.x) / SIDE;
    const char *from = ls_element(&job.src, corner) + first * job.src.nb[0] + along * sizeof(Element);
    char *to = ls_element(&job.dst, corner) + first * job.dst.nb[1] + along * sizeof(Element);
    pdl_wait(ctx);
    Element held[SIDE / LINES_AT_ONCE];
#pragma unroll
    for (int line = 0; line < SIDE; line += LINES_AT_ONCE) {
        const bool exists = first + line < width && along < height;
        held[line / LINES_AT_ONCE] = exists ? *reinterpret_cast<const Element *>(from + line * job.src.nb[0]) : 0;
    }
#pragma unroll
    for (int line = 0; line < SIDE; line += LINES_AT_ONCE) {
        tile[first + line][along] = held[line / LINES_AT_ONCE];
    }
    __syncthreads();
#pragma unroll
    for (int line = 0; line < SIDE; line += LINES_AT_ONCE) {
        if (first + line < height && along < width) {
            *reinterpret_cast<Element *>(to + line * job.dst.nb[1]) = static_cast<Element>(tile[along][first + line]);
        }
    }
}

/* Moves the dimension along which `side` is contiguous to `place`, from there or later. */
static bool bring_forward(transposition &job, const ls_view &side, int place) {
    for (int d = place; d < 4; d++) {
        if (side.nb[d] == ls_block_bytes(static_cast<int>(side.type)) && side.ne[d] >= SHORTEST_SIDE) {
            for (ls_view *view : {&job.dst, &job.src}) {
                std::swap(view->ne[place], view->ne[d]);
                std::swap(view->nb[place], view->nb[d]);
            }
            return true;
        }
    }
    return false;
}

bool plan_transposition(ls_copy_args args, transposition &job) {
    if (args.src.type != args.dst.type || !ls_is_float(static_cast<int>(args.src.type)) || !ls_match_shapes(&args)) {
        return false;
    }
    job = {args.dst, args.src};
    return bring_forward(job, job.dst, 0) && bring_forward(job, job.src, 1);
}

int launch_transposition(const transposition &job, const ls_launch_config *how) {
    const int64_t *ne = job.dst.ne;
    const grid_shape shape = {ls_ceil_div(ne[0], SIDE) * ls_ceil_div(ne[1], SIDE) * ne[2] * ne[3], THREADS};
    return job.dst.type == LS_F32 ? launch<transpose_kernel<uint32_t>>(how, shape, job)
                                  : launch<transpose_kernel<uint16_t>>(how, shape, job);
}
