/* The linker sends each of these calls here, in place of the runtime's function of the same name without __wrap_. */
#include "tests/compat/launches/runtime.h"

#include "tests/common/util.h"

#include <cuda_runtime_api.h>
#include <string.h>

enum { SHARED_PER_SM = 228 << 10 };

static struct {
    const void *function;
    const char *name;
} kernels[MOST_KERNELS];
static int count;

int kernel_count(void) {
    return count;
}

const char *kernel_name(int kernel) {
    return kernels[kernel].name;
}

static int encode_tensor_map(void) {
    return 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
/* Each object file calls this for its kernels, before main. */
void __wrap___cudaRegisterFunction(void **module, const char *function, const char *name) {
    (void)module;
    if (count == MOST_KERNELS) {
        die("the build has more than %d kernels", MOST_KERNELS);
    }
    kernels[count].function = function;
    kernels[count++].name = name;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    (void)arguments;
    for (int kernel = 0; kernel < count; kernel++) {
        if (kernels[kernel].function == function) {
            note_launch(kernel, (int64_t)config->gridDim.x * config->blockDim.x);
            return cudaSuccess;
        }
    }
    return cudaErrorInvalidDeviceFunction;
}

cudaError_t __wrap_cudaGetDevice(int *device) {
    *device = 0;
    return cudaSuccess;
}

/* The launchers ask only about shared memory. */
cudaError_t __wrap_cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    (void)attribute, (void)device;
    *value = SHARED_PER_SM;
    return cudaSuccess;
}

cudaError_t __wrap_cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    (void)function;
    memset(attributes, 0, sizeof *attributes);
    return cudaSuccess;
}

cudaError_t __wrap_cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute, int value) {
    (void)function, (void)attribute, (void)value;
    return cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                                    unsigned long long flags,
                                                    enum cudaDriverEntryPointQueryResult *found) {
    (void)name, (void)version, (void)flags;
    int (*encode)(void) = encode_tensor_map;
    memcpy((void *)function, (const void *)&encode, sizeof encode);
    *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                           enum cudaDriverEntryPointQueryResult *found) {
    return __wrap_cudaGetDriverEntryPointByVersion(name, function, 0, flags, found);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
