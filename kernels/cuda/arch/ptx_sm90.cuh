/* Wrappers of the PTX instructions that came with Hopper: TMA copies, clusters and setmaxnreg. A kernel that is built
 * for older cards too calls them under `if constexpr (HAS_TMA)`. */
#ifndef LS_CUDA_ARCH_PTX_SM90_CUH
#define LS_CUDA_ARCH_PTX_SM90_CUH

#include "kernels/cuda/arch/mbarrier.cuh"

/* GeForce Blackwell runs a copy to the cluster's address space in software. */
#if __CUDA_ARCH__ >= 1200
#define TMA_COPY "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
#else
#define TMA_COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#endif

/* These move registers between the warpgroups of a block. Every warpgroup must call one of them. */
template <int REGISTERS> DEVICE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> DEVICE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* True in one lane of a converged warp. ptxas knows that, and needs no loop to bring operands to uniform registers. */
DEVICE bool elect_one() {
    uint32_t elected;
    asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, one;\n}" : "=r"(elected));
    return elected;
}

DEVICE void mbarrier_expect_tx(uint32_t barrier, uint32_t size) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(size) : "memory");
}

DEVICE void tma_load(uint32_t to, const void *from, uint32_t size, uint32_t barrier) {
    asm volatile(TMA_COPY " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(size), "r"(barrier) : "memory");
}

/* A load of bytes that are read only once. L2 evicts them first, so that code, activations and the KV cache can
 * stay. */
DEVICE void tma_load_evict_first(uint32_t to, const void *from, uint32_t size, uint32_t barrier) {
    asm volatile("{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy, 1.0;\n" TMA_COPY
                 ".L2::cache_hint "
                 "[%0], [%1], %2, [%3], policy;\n}" ::"r"(to),
                 "l"(from), "r"(size), "r"(barrier)
                 : "memory");
}

DEVICE void tma_prefetch_l2(const void *from, uint32_t size) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(size) : "memory");
}

/* Reads the 16 bytes that have this address in block `rank` of the cluster. */
DEVICE int4 load_from_cluster(uint32_t address, uint32_t rank) {
    int4 value;
    asm volatile("{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %4, %5;\n"
                 "ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [remote];\n}"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address), "r"(rank)
                 : "memory");
    return value;
}

/* Waits for the cluster's other blocks, but not for this thread's stores to reach them. */
DEVICE void sync_cluster_relaxed() {
    asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/* Orders only the accesses to each block's own shared memory, which takes a far shorter fence. */
DEVICE void sync_cluster_shared() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;\nbarrier.cluster.arrive.relaxed;\n"
                 "barrier.cluster.wait;" ::
                     : "memory");
#else
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
#endif
}

DEVICE void sync_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

#endif
