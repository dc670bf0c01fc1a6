/* How every kernel is launched, and how it begins. */
#ifndef LS_CUDA_COMMON_LAUNCH_CUH
#define LS_CUDA_COMMON_LAUNCH_CUH

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/config/tile_layouts.h"

#include <cuda_runtime.h>

/* A kernel's first parameter. */
struct kernel_context {
    char *scratch;
    ls_trace *trace;
    uint32_t tag;
};

#if __CUDA_ARCH__ >= 900
constexpr bool HAS_PDL = true;
#else
constexpr bool HAS_PDL = false;
#endif

/* Lets the next kernel take its place on the card. It computes nothing until this one has ended. */
DEVICE void pdl_trigger() {
    if constexpr (HAS_PDL) {
        asm volatile("griddepcontrol.launch_dependents;");
    }
}

/* Before this a kernel may write nothing, and read only what no kernel in flight writes. Every kernel calls it,
 * so one that has ended vouches for all before it. */
DEVICE void pdl_wait(const kernel_context &ctx) {
    if constexpr (HAS_PDL) {
        asm volatile("griddepcontrol.wait;" ::: "memory");
    }
    if (threadIdx.x == 0 && blockIdx.x == 0) {
        ctx.trace->running = ctx.tag;
    }
}

/* A launch finds the instruction caches cold, and a small kernel spends most of its time filling them. So while it
 * waits for its turn it rehearses: body(false) takes the same path and touches no global memory. */
template <typename Body> DEVICE void warm_icache_and_run(const kernel_context &ctx, bool warms_icache, Body body) {
#pragma unroll 1
    for (int pass = opaque(!warms_icache || !HAS_PDL); pass < 2; pass++) {
        if (pass) {
            pdl_wait(ctx);
        }
        body(pass != 0);
        __syncthreads();
    }
}

/* Whether the kernel may start before the one ahead of it has ended. */
static inline bool uses_pdl(const ls_launch_config *how) {
    return how->pdl && !how->opens_graph;
}

struct grid_shape {
    int64_t blocks;
    int threads;
    int shared_bytes = 0;
    int cluster = 1;
};

/* For kernels that stride over their items. */
static inline int64_t blocks_for(int64_t items, int per_block) {
    return ls_min(ls_ceil_div(items, per_block), 1 << 20);
}

/* Kernels that ask for different shares of shared memory cannot be on a processor together, so all ask alike. */
template <auto kernel> static cudaError_t configure_once() {
    static uint64_t configured; /* a bit for each device */
    int device = 0;
    cudaError_t code = cudaGetDevice(&device);
    const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
    if (code || __atomic_load_n(&configured, __ATOMIC_ACQUIRE) & bit) {
        return code;
    }
    cudaFuncAttributes attributes;
    int shared = 0;
    code = cudaFuncGetAttributes(&attributes, kernel);
    code = code ? code : cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    code = code ? code
                : cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       shared - static_cast<int>(attributes.sharedSizeBytes));
    code = code ? code : cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
    __atomic_fetch_or(&configured, code ? 0 : bit, __ATOMIC_RELEASE);
    return code;
}

template <auto kernel, typename... Arguments>
static int launch(const ls_launch_config *how, grid_shape shape, const Arguments &...arguments) {
    if (shape.blocks > INT32_MAX) {
        return cudaErrorInvalidConfiguration;
    }
    cudaLaunchAttribute attributes[2] = {}; /* older GPUs know neither */
    cudaLaunchConfig_t config = {};
    if (uses_pdl(how)) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    }
    config.gridDim = static_cast<unsigned>(shape.blocks);
    config.blockDim = shape.threads;
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = static_cast<cudaStream_t>(how->queue);
    config.attrs = attributes;
    const cudaError_t code = configure_once<kernel>();
    return code ? code
                : cudaLaunchKernelEx(&config, kernel, kernel_context{how->scratch, how->trace, how->tag}, arguments...);
}

/* For the kernels of a step after its first. */
static inline ls_launch_config config_for_next_kernel(const ls_launch_config *how) {
    ls_launch_config next = *how;
    next.opens_graph = false;
    return next;
}

#endif
