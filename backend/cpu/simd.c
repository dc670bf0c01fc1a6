#include "backend/cpu/simd.h"

#include "env/knobs.h"

extern const struct ls_simd ls_baseline_kernels, ls_avx2_kernels, ls_avx512_kernels, ls_neon_kernels;

const struct ls_simd *ls_simd(void) {
#if defined(__x86_64__) && !defined(LS_BASELINE_ONLY)
    const int widest = ls_knobs()->simd == LS_SIMD_AUTO ? LS_SIMD_AVX512 : ls_knobs()->simd;
    /* Every processor with these two has F16C, which older compilers cannot ask for. */
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (widest >= LS_SIMD_AVX512 && avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni")) {
        return &ls_avx512_kernels;
    }
    if (widest >= LS_SIMD_AVX2 && avx2) {
        return &ls_avx2_kernels;
    }
#elif defined(__aarch64__) && !defined(LS_BASELINE_ONLY)
    if (ls_knobs()->simd != LS_SIMD_BASELINE) {
        return &ls_neon_kernels;
    }
#endif
    return &ls_baseline_kernels;
}
