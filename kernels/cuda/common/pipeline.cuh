/* A ring of slots in shared memory, with two barriers for each. Every party keeps its own cursor.
 * Each thread that has read a slot arrives for itself, since racecheck does not let one lane vouch for its warp. */
#ifndef LS_CUDA_COMMON_PIPELINE_CUH
#define LS_CUDA_COMMON_PIPELINE_CUH

#include "kernels/cuda/arch/ptx_sm90.cuh"

template <int MOST_SLOTS> struct ring_barriers {
    uint64_t filled[MOST_SLOTS], emptied[MOST_SLOTS];

    /* By every thread. A barrier must follow, after publish_barriers if the copy engine or another block is a party. */
    METHOD void init(int fillers, int emptiers) {
#pragma unroll 1
        for (int slot = 0; threadIdx.x == 0 && slot < MOST_SLOTS; slot++) {
            init_barrier(shared_address(filled + slot), fillers);
            init_barrier(shared_address(emptied + slot), emptiers);
        }
    }
};

template <int MOST_SLOTS> struct ring_cursor {
    uint32_t barriers;
    int slots;
    int slot = 0;
    uint32_t lap = 0;

    METHOD ring_cursor(const ring_barriers<MOST_SLOTS> &all, int count)
        : barriers(shared_address(&all)), slots(count) {}

    METHOD uint32_t filled() const {
        return barriers + slot * sizeof(uint64_t);
    }

    METHOD uint32_t emptied() const {
        return filled() + MOST_SLOTS * sizeof(uint64_t);
    }

    METHOD void await_filled() const {
        await_barrier(filled(), lap);
    }

    /* In the first lap it returns at once. */
    METHOD void await_emptied() const {
        await_barrier(emptied(), lap ^ 1);
    }

    /* For the filler, without waiting: whether what it put in this slot in this lap has been read. */
    METHOD bool is_released() const {
        return has_completed(emptied(), lap);
    }

    METHOD ring_cursor before() const {
        ring_cursor earlier = *this;
        earlier.lap ^= slot == 0;
        earlier.slot = (slot ? slot : slots) - 1;
        return earlier;
    }

    METHOD void advance() {
        lap ^= slot + 1 == slots;
        slot = slot + 1 == slots ? 0 : slot + 1;
    }
};

#endif
