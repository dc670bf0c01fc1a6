/* What the blocks of a cluster tell each other. Only cards with PDL have clusters, and on others these do nothing. */
#ifndef LS_CUDA_COMMON_CLUSTER_CUH
#define LS_CUDA_COMMON_CLUSTER_CUH

#include "kernels/cuda/arch/ptx_sm90.cuh"

constexpr int MOST_CLUSTER_BLOCKS = 8;

/* The two halves of a barrier that orders no stores, and so does not wait for any. */
DEVICE void arrive_in_cluster() {
    if constexpr (HAS_TMA) {
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }
}

DEVICE void wait_in_cluster() {
    if constexpr (HAS_TMA) {
        asm volatile("barrier.cluster.wait;" ::: "memory");
    }
}

/* Floats in shared memory that blocks of the cluster fill, once. One warp calls `expect`, and a barrier of the cluster
 * must follow before any block sends. A block may not end before it has waited. */
template <int COUNT> struct cluster_inbox {
    uint64_t barrier;
    float values[COUNT];

    METHOD void expect(int count) {
        if constexpr (HAS_TMA) {
            if (elect_one()) {
                mbarrier_init(shared_address(&barrier), 1);
            }
            fence_barrier_init();
            __syncwarp();
            if (elect_one()) {
                mbarrier_expect_tx(shared_address(&barrier), count * sizeof(float));
            }
            __syncwarp();
        }
    }

    /* Stores to this inbox of block `rank`. */
    METHOD void send_if(bool wanted, int rank, int index, float value) {
        if constexpr (HAS_TMA) {
            asm volatile(
                "{\n.reg .pred wanted;\n.reg .b32 to, barrier;\nsetp.ne.u32 wanted, %4, 0;\n"
                "mapa.shared::cluster.u32 to, %0, %2;\nmapa.shared::cluster.u32 barrier, %1, %2;\n"
                "@wanted st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [barrier];\n}" ::"r"(
                    shared_address(values + index)),
                "r"(shared_address(&barrier)), "r"(wanted ? rank : 0), "r"(ls_bits(value)),
                "r"(static_cast<uint32_t>(wanted))
                : "memory");
        }
    }

    METHOD void wait() {
        if constexpr (HAS_TMA) {
            mbarrier_wait(shared_address(&barrier), 0);
        }
    }
};

#endif
