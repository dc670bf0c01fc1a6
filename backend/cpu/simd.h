/* The CPU kernels are built once for each instruction set. This picks one of those builds. */
#ifndef LS_BACKEND_CPU_SIMD_H
#define LS_BACKEND_CPU_SIMD_H

#include "kernels/cpu/runtime.h"

/* The widest that the CPU has and LOCKSTEP_SIMD allows. */
const struct ls_simd *ls_simd(void);

#endif
