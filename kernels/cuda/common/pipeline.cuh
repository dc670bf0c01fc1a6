/* A ring of slots in shared memory, with two barriers for each. Every party keeps its own cursor.
 * Each thread that has read a slot arrives for itself, since racecheck does not let one lane vouch for its warp. */
#ifndef LS_CUDA_COMMON_PIPELINE_CUH
#define LS_CUDA_COMMON_PIPELINE_CUH

#include "kernels/cuda/arch/ptx_sm90.cuh"

template <int MOST_STAGES> struct pipeline_barriers {
    uint64_t full[MOST_STAGES], empty[MOST_STAGES];

    /* By every thread. A barrier must follow, after fence_barrier_init if the copy engine or another block is a party. */
    METHOD void init(int producers, int consumers) {
#pragma unroll 1
        for (int stage = 0; threadIdx.x == 0 && stage < MOST_STAGES; stage++) {
            mbarrier_init(shared_address(full + stage), producers);
            mbarrier_init(shared_address(empty + stage), consumers);
        }
    }
};

template <int MOST_STAGES> struct pipeline_state {
    uint32_t barriers;
    int stages;
    int stage = 0;
    uint32_t phase = 0;

    METHOD pipeline_state(const pipeline_barriers<MOST_STAGES> &all, int count)
        : barriers(shared_address(&all)), stages(count) {}

    METHOD uint32_t full() const {
        return barriers + stage * sizeof(uint64_t);
    }

    METHOD uint32_t empty() const {
        return full() + MOST_STAGES * sizeof(uint64_t);
    }

    METHOD void wait_full() const {
        mbarrier_wait(full(), phase);
    }

    /* In the first lap it returns at once. */
    METHOD void wait_empty() const {
        mbarrier_wait(empty(), phase ^ 1);
    }

    /* For the filler, without waiting: whether what it put in this slot in this lap has been read. */
    METHOD bool is_released() const {
        return mbarrier_test(empty(), phase);
    }

    METHOD pipeline_state before() const {
        pipeline_state earlier = *this;
        earlier.phase ^= stage == 0;
        earlier.stage = (stage ? stage : stages) - 1;
        return earlier;
    }

    METHOD void advance() {
        phase ^= stage + 1 == stages;
        stage = stage + 1 == stages ? 0 : stage + 1;
    }
};

#endif
