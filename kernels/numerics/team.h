/* Work that the threads of a block share. The reference device does it as a team of one. */
#ifndef LS_NUMERICS_TEAM_H
#define LS_NUMERICS_TEAM_H

#include "kernels/numerics/scalar.h"

struct ls_team {
    int member, size;
};

/* Returns once every member has come here, with what they wrote before in view. */
LS_FN void ls_team_meet(void) {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
}

/* Starts a copy from global memory to the team's own. A member can have many under way, with no register for any. */
LS_FN void ls_team_fetch(float *to, const float *from) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"((uint32_t)__cvta_generic_to_shared(to)), "l"(from)
                 : "memory");
#else
    *to = *from;
#endif
}

/* Returns once this member's copies are done. */
LS_FN void ls_team_await_fetches(void) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/* The rest is for a team that is one warp. Every member calls, and every member gets the result. */
enum { LS_WARP_MEMBERS = 32 };

#ifdef __CUDA_ARCH__
#define LS_ACROSS_WARP(x, combined)                                                                                    \
    for (int distance = 1; distance < LS_WARP_MEMBERS; distance *= 2) {                                                \
        const auto other = __shfl_xor_sync(0xFFFFFFFFU, x, distance);                                                  \
        x = combined;                                                                                                  \
    }
#else
#define LS_ACROSS_WARP(x, combined)
#endif

/* None is NaN. */
LS_FN float ls_warp_highest(float x) {
    LS_ACROSS_WARP(x, fmaxf(x, other))
    return x;
}

LS_FN int64_t ls_warp_total(int64_t x) {
    LS_ACROSS_WARP(x, x + other)
    return x;
}

/* What one member has. */
LS_FN float ls_warp_take(float x, int member) {
#ifdef __CUDA_ARCH__
    return __shfl_sync(0xFFFFFFFFU, x, member);
#else
    (void)member;
    return x;
#endif
}

LS_FN uint64_t ls_warp_least(uint64_t x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    const uint32_t high = __reduce_min_sync(0xFFFFFFFFU, (uint32_t)(x >> 32));
    return (uint64_t)high << 32 | __reduce_min_sync(0xFFFFFFFFU, x >> 32 == high ? (uint32_t)x : UINT32_MAX);
#else
    LS_ACROSS_WARP(x, other < x ? other : x)
    return x;
#endif
}

/* The sum that reduce.h defines, for up to 32 terms. A member reads only its own. */
LS_FN float ls_warp_sum_in_pairs(const float *terms, int count, struct ls_team warp) {
#ifdef __CUDA_ARCH__
    float x = 0.0F + (warp.member < count ? terms[warp.member] : 0.0F);
    LS_ACROSS_WARP(x, x + other)
    return x;
#else
    (void)warp;
    float lanes[LS_WARP_MEMBERS];
    for (int i = 0; i < LS_WARP_MEMBERS; i++) {
        lanes[i] = 0.0F + (i < count ? terms[i] : 0.0F);
    }
    for (int distance = 1; distance < LS_WARP_MEMBERS; distance *= 2) {
        for (int i = 0; i < LS_WARP_MEMBERS; i += 2 * distance) {
            lanes[i] += lanes[i + distance];
        }
    }
    return lanes[0];
#endif
}

#endif
