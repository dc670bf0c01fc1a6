/* An mbarrier is 8 bytes of shared memory that count arrivals, and flip their phase when all have come. These wrappers
 * work on every architecture. Turing has no such instruction, and counts with atomics. */
#ifndef LS_CUDA_ARCH_MBARRIER_CUH
#define LS_CUDA_ARCH_MBARRIER_CUH

#include "kernels/cuda/arch/ptx.cuh"

#if __CUDA_ARCH__ >= 800
DEVICE void mbarrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE bool mbarrier_test(uint32_t barrier, uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{\n.reg .pred done;\nmbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\nselp.u32 %0, 1, 0, done;\n}"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
    return done;
}

DEVICE void mbarrier_arrive_if(bool arrives, uint32_t barrier) {
    asm volatile("{\n.reg .pred arrives;\nsetp.ne.u32 arrives, %1, 0;\n@arrives "
                 "mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(barrier),
                 "r"(static_cast<uint32_t>(arrives))
                 : "memory");
}

/* Makes one arrival at the barrier, once this thread's cp.async copies so far have landed. */
DEVICE void cp_async_mbarrier_arrive(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
#else
/* The first word has the arrivals that are still missing, and above them the number of the phase. The second has the
 * arrivals of a whole phase. */
constexpr int MBARRIER_PHASE_BIT = 16;

DEVICE void mbarrier_init(uint32_t barrier, int arrivals) {
    *shared_pointer<int2>(barrier) = {arrivals, arrivals};
}

DEVICE bool mbarrier_test(uint32_t barrier, uint32_t parity) {
    uint32_t word;
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(word) : "r"(barrier) : "memory");
    return (word >> MBARRIER_PHASE_BIT ^ parity) & 1;
}

/* One lane arrives for all that came with it, since atomics on one word take turns. */
DEVICE void mbarrier_arrive_if(bool arrives, uint32_t barrier) {
    const unsigned active = __activemask();
    const unsigned peers = __match_any_sync(active, arrives ? barrier : ~0U);
    __syncwarp(active);
    if (arrives && lane_index() == __ffs(static_cast<int>(peers)) - 1) {
        unsigned *words = shared_pointer<unsigned>(barrier);
        const unsigned count = __popc(peers);
        __threadfence_block();
        if (atomicSub(words, count) % (1U << MBARRIER_PHASE_BIT) == count) {
            __threadfence_block();
            atomicAdd(words, (1U << MBARRIER_PHASE_BIT) + words[1]);
        }
    }
}

/* Turing's stand-in for cp.async has landed when it returns. */
DEVICE void cp_async_mbarrier_arrive(uint32_t barrier) {
    mbarrier_arrive_if(true, barrier);
}
#endif

DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{\n"
                 ".reg .pred done;\n"
                 "again:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
#else
    /* Before Hopper a warp cannot sleep on a barrier. The nap leaves its issue slots to the warps that it waits for. */
    while (!mbarrier_test(barrier, parity)) {
        __nanosleep(20);
    }
#endif
}

/* Orders this thread's writes to shared memory before later accesses by wgmma or TMA. A barrier must follow. */
DEVICE void fence_async_proxy() {
    if constexpr (HAS_TMA) {
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
}

/* Shows new barriers to TMA and to the other blocks of a cluster. */
DEVICE void fence_barrier_init() {
    if constexpr (HAS_TMA) {
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        if (threadIdx.x < WARP) {
            fence_async_proxy();
        }
    }
}

#endif
