/* What the CUDA driver makes of an RTX 5090, an Orin and a GB10. The linker sends its calls here, so this needs no GPU. */
#include "backend/cuda/driver.c" // NOLINT(bugprone-suspicious-include): it needs this test's LS_CODES

enum { GPUS = 3, FREE = 4096 };

static const struct cudaDeviceProp gpus[GPUS] = {
    {.major = 12, .minor = 0}, {.major = 8, .minor = 7, .integrated = 1}, {.major = 12, .minor = 1, .integrated = 1}};
static const size_t totals[GPUS] = {(size_t)1 << 50, 1 << 20, (size_t)1 << 50};
static bool spins[GPUS];
static int selected;

cudaError_t __wrap_cudaGetDeviceCount(int *count);
cudaError_t __wrap_cudaGetDeviceCount(int *count) {
    *count = GPUS;
    return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceProperties(struct cudaDeviceProp *gpu, int ordinal);
cudaError_t __wrap_cudaGetDeviceProperties(struct cudaDeviceProp *gpu, int ordinal) {
    *gpu = gpus[ordinal];
    return cudaSuccess;
}

/* Its name in CUDA 12. */
cudaError_t __wrap_cudaGetDeviceProperties_v2(struct cudaDeviceProp *gpu, int ordinal);
cudaError_t __wrap_cudaGetDeviceProperties_v2(struct cudaDeviceProp *gpu, int ordinal) {
    return __wrap_cudaGetDeviceProperties(gpu, ordinal);
}

cudaError_t __wrap_cudaInitDevice(int ordinal, unsigned device_flags, unsigned flags);
cudaError_t __wrap_cudaInitDevice(int ordinal, unsigned device_flags, unsigned flags) {
    spins[ordinal] = flags == cudaInitDeviceFlagsAreValid && device_flags == cudaDeviceScheduleSpin;
    return cudaSuccess;
}

cudaError_t __wrap_cudaSetDevice(int ordinal);
cudaError_t __wrap_cudaSetDevice(int ordinal) {
    selected = ordinal;
    return cudaSuccess;
}

cudaError_t __wrap_cudaMemGetInfo(size_t *available, size_t *total);
cudaError_t __wrap_cudaMemGetInfo(size_t *available, size_t *total) {
    *available = FREE;
    *total = totals[selected];
    return cudaSuccess;
}

int main(void) {
    static struct ls_device devices[LS_MAX_DEVICES];
    const char *why = NULL;
    const int count = ls_find_cuda_devices(devices, &why);
    for (int i = 0; i < count; i++) {
        size_t available = 0;
        size_t total = 0;
        driver.memory(&devices[i], &available, &total);
        printf("%s %zu\n", spins[i] ? "spins" : "default", available);
    }
    return 0;
}
