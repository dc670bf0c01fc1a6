/* Wrappers of the PTX instructions that only Hopper's kernels use: mbarriers, TMA copies, clusters and setmaxnreg. */
#ifndef LS_CUDA_ARCH_PTX_SM90_CUH
#define LS_CUDA_ARCH_PTX_SM90_CUH

#include "kernels/cuda/arch/ptx.cuh"

/* These move registers between the warpgroups of a block. Every warpgroup must call one of them. */
template <int REGISTERS> DEVICE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> DEVICE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* Orders this thread's writes to shared memory before later accesses by wgmma or TMA. A barrier must follow. */
DEVICE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void mbarrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile("{\n"
                 ".reg .pred done;\n"
                 "again:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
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

/* If `arrives`, arrives at the barrier that has this address in block `rank` of the cluster. */
DEVICE void mbarrier_arrive_in_cluster(uint32_t barrier, uint32_t rank, bool arrives) {
    asm volatile("{\n"
                 ".reg .pred arrives;\n"
                 ".reg .b32 remote;\n"
                 "setp.ne.u32 arrives, %2, 0;\n"
                 "mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "@arrives mbarrier.arrive.shared::cluster.b64 _, [remote];\n"
                 "}" ::"r"(barrier),
                 "r"(rank), "r"(static_cast<uint32_t>(arrives))
                 : "memory");
}

/* Makes one arrival at the barrier, once this thread's cp.async copies so far have landed. */
DEVICE void cp_async_mbarrier_arrive(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_expect_tx(uint32_t barrier, uint32_t size) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(size) : "memory");
}

DEVICE void tma_load(uint32_t to, const void *from, uint32_t size, uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(size), "r"(barrier)
                 : "memory");
}

/* A load of bytes that are read only once. L2 evicts them first, so that code, activations and the KV cache can
 * stay. */
DEVICE void tma_load_evict_first(uint32_t to, const void *from, uint32_t size, uint32_t barrier) {
    asm volatile("{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], policy;\n}" ::"r"(to),
                 "l"(from), "r"(size), "r"(barrier)
                 : "memory");
}

DEVICE void tma_prefetch_l2(const void *from, uint32_t size) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(size) : "memory");
}

/* Writes to the same address, and signals the same barrier, in each block of the cluster that has a bit in `blocks`. */
DEVICE void tma_load_multicast(uint32_t to, const void *from, uint32_t size, uint32_t barrier, uint16_t blocks) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(size), "r"(barrier), "h"(blocks)
                 : "memory");
}

DEVICE void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    if (threadIdx.x < WARP) {
        fence_async_proxy();
    }
}

DEVICE void sync_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

#endif
