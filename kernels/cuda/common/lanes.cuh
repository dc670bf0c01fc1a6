/* Reductions across the lanes of a warp or the warps of a block. Every thread gets the result. */
#ifndef LS_CUDA_COMMON_LANES_CUH
#define LS_CUDA_COMMON_LANES_CUH

#include "kernels/cuda/common/launch.cuh"

/* Reduces each group of LANES threads as a fixed tree: neighbours in pairs, then the pairs in pairs, and so on. A group
 * of more than one warp must be the whole block. `combine` must be commutative. */
template <int LANES, typename T, typename Combine> DEVICE T combine_lanes(T mine, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < LANES && distance < WARP; distance *= 2) {
        mine = combine(mine, __shfl_xor_sync(ALL_LANES, mine, distance));
    }
    if constexpr (LANES > WARP) {
        __shared__ T of_warps[LANES / WARP];
        if (lane_index() == 0) {
            of_warps[threadIdx.x / WARP] = mine;
        }
        __syncthreads();
        mine = of_warps[lane_index() % (LANES / WARP)];
        __syncthreads(); /* the next call writes there */
        mine = combine_lanes<LANES / WARP>(mine, combine);
    }
    return mine;
}

/* The same tree within a warp, for groups of `lanes` threads: a power of two that is known only at run time. It stops at
 * MOST lanes. */
template <int MOST, typename T, typename Combine> DEVICE T combine_lanes(T mine, int lanes, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < MOST; distance *= 2) {
        const T other = __shfl_xor_sync(ALL_LANES, mine, distance);
        mine = distance < lanes ? combine(mine, other) : mine;
    }
    return mine;
}

template <int LANES, typename T> DEVICE T add_lanes(T mine) {
    return combine_lanes<LANES>(mine, [](T a, T b) { return a + b; });
}

template <int LANES, typename Integer> DEVICE Integer largest_of_lanes(Integer mine) {
    return combine_lanes<LANES>(mine, [](Integer a, Integer b) { return max(a, b); });
}

template <typename Integer> DEVICE Integer largest_in_warp(Integer mine) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(ALL_LANES, mine);
#else
    return largest_of_lanes<WARP>(mine);
#endif
}

DEVICE int32_t sum_in_warp(int32_t mine) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(ALL_LANES, mine);
#else
    return add_lanes<WARP>(mine);
#endif
}

DEVICE ls_team block_team() {
    return {static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)};
}

#endif
