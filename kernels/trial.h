/* A trial of a GPU's tensor cores, for the self-check. It is one MMA with the shape of one wgmma. */
#ifndef LS_KERNELS_TRIAL_H
#define LS_KERNELS_TRIAL_H

#include "kernels/kernels.h"

enum { LS_TRIAL_ROWS = 64, LS_TRIAL_COLUMNS = 32, LS_TRIAL_K = 16 };
enum ls_instruction { LS_MMA, LS_WGMMA };

/* The operands are f16. The results replace the sums. */
struct ls_trial {
    uint16_t rows[LS_TRIAL_ROWS][LS_TRIAL_K], columns[LS_TRIAL_COLUMNS][LS_TRIAL_K];
    float sums[LS_TRIAL_ROWS][LS_TRIAL_COLUMNS];
};

#ifdef __cplusplus
extern "C" {
#endif

/* The trial lies in memory that kernels can reach. Returns 0 or a cudaError_t. */
int ls_cuda_trial(enum ls_instruction instruction, struct ls_trial *trial, const struct ls_launch_config *how);

#ifdef __cplusplus
}
#endif

#endif
