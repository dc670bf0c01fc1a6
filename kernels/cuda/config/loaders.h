/* How a kernel brings its operands to shared memory. A card can run its own loader and every one before it. */
#ifndef LS_CUDA_CONFIG_LOADERS_H
#define LS_CUDA_CONFIG_LOADERS_H

enum ls_loader {
    LS_PLAIN_LOADS, /* through registers: Turing */
    LS_CP_ASYNC,    /* sm_80 to sm_89 */
    LS_TMA,         /* Hopper and Blackwell */
};

#endif
