/* A thread's share of a trial, which the self-check runs. Four warps take 16 rows each, and mma.sync and wgmma lay
 * those out alike. */
#ifndef LS_CUDA_MISC_TRIAL_CUH
#define LS_CUDA_MISC_TRIAL_CUH

#include "kernels/cuda/common/launch.cuh"
#include "kernels/trial.h"

constexpr int TRIAL_THREADS = LS_TRIAL_ROWS / 16 * WARP;

/* This lane's two operands in the given half of an MMA's k. */
DEVICE uint32_t pair_of_lane(const uint16_t *operands, int half) {
    const uint16_t *first = operands + half * 8 + lane_index() % 4 * 2;
    return first[0] | static_cast<uint32_t>(first[1]) << 16;
}

struct trial_share {
    ls_trial &trial;
    uint32_t a[4];
    float sums[LS_TRIAL_COLUMNS / 2];

    METHOD trial_share(ls_trial &whole) : trial(whole) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            a[i] = pair_of_lane(trial.rows[row(i % 2)], i / 2);
        }
#pragma unroll
        for (int i = 0; i < LS_TRIAL_COLUMNS / 2; i++) {
            sums[i] = result(i);
        }
    }

    static METHOD int row(int half) {
        return static_cast<int>(threadIdx.x) / WARP * 16 + half * 8 + lane_index() / 4;
    }

    METHOD float &result(int i) const {
        return trial.sums[row(i / 2 % 2)][i / 4 * 8 + lane_index() % 4 * 2 + i % 2];
    }

    METHOD void store() const {
#pragma unroll
        for (int i = 0; i < LS_TRIAL_COLUMNS / 2; i++) {
            result(i) = sums[i];
        }
    }
};

int launch_wgmma_trial(ls_trial *trial, const ls_launch_config *how);

#endif
