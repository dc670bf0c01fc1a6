/* A thread takes 16 bytes of one upload, so that all of them cross the bus in one round trip. */
#include "kernels/uploads.h"

#include <algorithm>
#include <cstdint>
#include <cuda_runtime.h>

constexpr int THREADS = 256;
static_assert(sizeof(uint4) == LS_UPLOAD_ALIGNMENT);

static __global__ void uploads_kernel(const __grid_constant__ ls_uploads uploads) {
    const ls_staged &upload = uploads.each[blockIdx.y];
    const size_t first = (size_t{blockIdx.x} * THREADS + threadIdx.x) * sizeof(uint4);
    if (first >= upload.size) {
        return;
    }
    const uint4 piece = __ldcv(reinterpret_cast<const uint4 *>(upload.from + first));
    char *to = upload.to + first;
    if (first + sizeof piece <= upload.size && reinterpret_cast<uintptr_t>(to) % sizeof piece == 0) {
        *reinterpret_cast<uint4 *>(to) = piece;
        return;
    }
#pragma unroll
    for (size_t i = 0; i < sizeof piece; i++) {
        if (first + i < upload.size) {
            to[i] = reinterpret_cast<const char *>(&piece)[i];
        }
    }
}

int ls_cuda_uploads(const ls_uploads *uploads, void *queue) {
    size_t largest = 1;
    for (int i = 0; i < uploads->count; i++) {
        largest = std::max(largest, uploads->each[i].size);
    }
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((largest - 1) / (THREADS * sizeof(uint4)) + 1, uploads->count);
    config.blockDim = THREADS;
    config.stream = static_cast<cudaStream_t>(queue);
    return cudaLaunchKernelEx(&config, uploads_kernel, *uploads);
}
