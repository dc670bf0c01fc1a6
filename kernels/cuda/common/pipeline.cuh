/* A producer-consumer pipeline of stages in shared memory. Each stage has a full and an empty mbarrier.
 *
 *   producer:  wait_empty()  write the stage  arrive at full()   advance()
 *   consumer:  wait_full()   read the stage   arrive at empty()  advance()
 *
 * Each producer and consumer keeps its own pipeline_state, whose phase flips whenever it wraps around to stage 0.
 * Every thread that has read a stage arrives for itself, since racecheck does not let one lane arrive for its warp.
 * https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-mbarrier */
#ifndef LS_CUDA_COMMON_PIPELINE_CUH
#define LS_CUDA_COMMON_PIPELINE_CUH

#include "kernels/cuda/arch/ptx_sm90.cuh"

template <int MOST_STAGES> struct pipeline_barriers {
    uint64_t full[MOST_STAGES], empty[MOST_STAGES];

    /* Every thread calls it, and a barrier must follow. If TMA or another block uses the pipeline, fence_barrier_init
     * must come before that barrier. */
    METHOD void init(int producers, int consumers) {
#pragma unroll 1
        for (int stage = 0; threadIdx.x == 0 && stage < MOST_STAGES; stage++) {
            mbarrier_init(shared_address(full + stage), producers);
            mbarrier_init(shared_address(empty + stage), consumers);
        }
    }

    /* The same for one stage, by one warp. A barrier takes some 50 cycles to make, so a short kernel deals them out. */
    METHOD void init_stage(int stage, int producers, int consumers) {
        if (lane_index() == 0) {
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

    /* The first time through the stages, it returns at once. */
    METHOD void wait_empty() const {
        mbarrier_wait(empty(), phase ^ 1);
    }

    /* Tells a producer, without waiting, whether the consumers have read what it put in this stage in this phase. */
    METHOD bool is_released() const {
        return mbarrier_test(empty(), phase);
    }

    METHOD pipeline_state before() const {
        pipeline_state earlier = *this;
        earlier.phase ^= stage == 0;
        earlier.stage = (stage ? stage : stages) - 1;
        return earlier;
    }

    METHOD void advance_if(bool advances) {
        stage += advances;
        phase ^= stage == stages;
        stage = stage == stages ? 0 : stage;
    }

    METHOD void advance() {
        phase ^= stage + 1 == stages;
        stage = stage + 1 == stages ? 0 : stage + 1;
    }
};

#endif
