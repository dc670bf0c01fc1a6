#include "backend/numerics1.h"

#include "backend/device.h"
#include "env/knobs.h"
#include "kernels/numerics1/numerics1.h"

static const char *const families[LS_FAMILY_COUNT] = {"hopper", "ampere", "turing"};
static struct ls_device devices[LS_FAMILY_COUNT];
static struct ls_driver driver;
static const struct ls_driver *reference_driver;

/* The tuned kernels ask more of a CPU than these do, so the choice is not theirs. */
static ls_numerics1_kernel *frozen_kernel(bool matmul) {
#if defined(__x86_64__) && !defined(LS_BASELINE_ONLY)
    const int most = ls_knobs()->simd;
    const bool avx2 = most != LS_SIMD_BASELINE && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && most != LS_SIMD_AVX2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        return matmul ? ls_numerics1_matmul_avx512 : ls_numerics1_attention_avx512;
    }
    if (avx2) {
        return matmul ? ls_numerics1_matmul_avx2 : ls_numerics1_attention_avx2;
    }
#endif
    return matmul ? ls_numerics1_matmul_baseline : ls_numerics1_attention_baseline;
}

static int launch(const struct ls_device *device, int kernel, const union ls_kernel_args *args,
                  const struct ls_launch_config *how) {
    if (kernel != LS_KERNEL_matmul && kernel != LS_KERNEL_attention) {
        return reference_driver->launch(device, kernel, args, how);
    }
    how->trace->running = how->tag;
    return frozen_kernel(kernel == LS_KERNEL_matmul)(args, how, (enum ls_family)(device - devices));
}

void ls_make_numerics1_devices(const struct ls_device *reference) {
    reference_driver = reference->driver;
    driver = *reference_driver;
    driver.launch = launch;
    for (struct ls_device *device = devices; device < devices + LS_FAMILY_COUNT; device++) {
        *device = *reference;
        device->driver = &driver;
        device->target.numerics = 1;
        ls_init_device(device, reference->handle.registry, 0);
    }
}

struct ls_device *ls_numerics1_device(const char *family) {
    for (int i = 0; i < LS_FAMILY_COUNT; i++) {
        if (strcmp(family, families[i]) == 0) {
            return &devices[i];
        }
    }
    return NULL;
}

const char *ls_numerics1_family(const struct ls_device *device) {
    return device->driver == &driver ? families[device - devices] : NULL;
}
