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
#ifdef __CUDA_ARCH__
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"((uint32_t)__cvta_generic_to_shared(to)),
                 "l"(from)
                 : "memory");
#else
    *to = *from;
#endif
}

/* Returns once this member's copies are done. */
LS_FN void ls_team_await_fetches(void) {
#ifdef __CUDA_ARCH__
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

#endif
