/* How every kernel is launched, and how it begins.
 *
 * On Hopper and later, kernels use programmatic dependent launch (PDL). A kernel starts while the one before it still
 * runs, and does what it can without that one's results: computing addresses, prefetching weights, warming the icache.
 *
 *   kernel n      | pdl_trigger ... pdl_wait ======= work =======|
 *   kernel n + 1        | pdl_trigger, prologue, pdl_wait .......|======= work =======|
 *
 * https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-griddepcontrol */
#ifndef LS_CUDA_COMMON_LAUNCH_CUH
#define LS_CUDA_COMMON_LAUNCH_CUH

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/config/tile_layouts.h"

#include <cuda_runtime.h>

/* Every kernel's first parameter. The tag names the launch in the message about a fault. */
struct kernel_context {
    char *scratch;
    ls_trace *trace;
    uint32_t tag, is_silent;
};

#if __CUDA_ARCH__ >= 900
constexpr bool HAS_PDL = true;
#else
constexpr bool HAS_PDL = false;
#endif

/* Lets the next kernel start. That kernel's pdl_wait still lasts until this one has ended. */
DEVICE void pdl_trigger() {
    if constexpr (HAS_PDL) {
        asm volatile("griddepcontrol.launch_dependents;");
    }
}

/* Waits for the kernel before this one to end. Until then a kernel may write nothing, and may read only what no kernel
 * in flight writes. Every kernel calls this, so when one has ended, all before it have too. */
DEVICE void pdl_wait(const kernel_context &ctx) {
    if constexpr (HAS_PDL) {
        asm volatile("griddepcontrol.wait;" ::: "memory");
    }
    /* After a branch here, ptxas may take the warp for diverged, and stop using uniform registers. */
    asm volatile("{\n.reg .pred first;\nsetp.eq.u32 first, %2, 0;\n@first st.volatile.u32 [%0], %1;\n}" ::"l"(
                     &ctx.trace->running),
                 "r"(ctx.tag), "r"(threadIdx.x | blockIdx.x | ctx.is_silent));
}

/* A kernel starts with cold instruction caches, and a small one spends most of its time filling them. So it first calls
 * body(false), which must take the same path but touch no global memory, and then pdl_wait and body(true). */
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

/* Only a few blocks find room beside a GEMV. Any more start as it ends, and warming the icache would delay them. */
static inline bool repays_warming(int64_t blocks, const ls_launch_config *how) {
    constexpr int MOST_EARLY_BLOCKS = 10;
    return uses_pdl(how) && blocks <= MOST_EARLY_BLOCKS;
}

struct grid_shape {
    int64_t blocks;
    int threads;
    int shared_bytes = 0;
    int cluster = 1;
};

/* The size of the grid, for a kernel with a grid-stride loop. */
static inline int64_t blocks_for(int64_t items, int per_block) {
    return ls_min(ls_ceil_div(items, per_block), 1 << 20);
}

/* Kernels with different shared-memory carveouts cannot be on an SM together, which would defeat PDL. So all ask for
 * the largest. Under a forced table that is its own card's `limit`. */
template <auto kernel> static cudaError_t configure_once(int limit) {
    static uint64_t configured; /* a bit for each device */
    int device = 0;
    if (const cudaError_t code = cudaGetDevice(&device)) {
        return code;
    }
    const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
    if (__atomic_load_n(&configured, __ATOMIC_ACQUIRE) & bit) {
        return cudaSuccess;
    }
    cudaFuncAttributes attributes;
    if (const cudaError_t code = cudaFuncGetAttributes(&attributes, kernel)) {
        return code;
    }
    int shared = 0;
    if (const cudaError_t code = cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)) {
        return code;
    }
    int per_sm = 0;
    if (const cudaError_t code = cudaDeviceGetAttribute(&per_sm, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device)) {
        return code;
    }
    shared = limit ? limit : shared;
    const int carveout = 100 * shared / per_sm; /* CUDA rounds it up to a size that the card has */
    const int dynamic = shared - static_cast<int>(attributes.sharedSizeBytes);
    if (const cudaError_t code = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic)) {
        return code;
    }
    if (const cudaError_t code =
            cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout)) {
        return code;
    }
    __atomic_fetch_or(&configured, bit, __ATOMIC_RELEASE);
    return cudaSuccess;
}

template <auto kernel, typename... Arguments>
static int launch(const ls_launch_config *how, grid_shape shape, const Arguments &...arguments) {
    if (shape.blocks > INT32_MAX) {
        return cudaErrorInvalidConfiguration;
    }
    cudaLaunchAttribute attributes[2] = {}; /* older GPUs accept neither, so each is set only when needed */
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
    if (const cudaError_t code = configure_once<kernel>(how->shared)) {
        return code;
    }
    return cudaLaunchKernelEx(&config, kernel, kernel_context{how->scratch, how->trace, how->tag, how->is_silent},
                              arguments...);
}

/* A launch may take several kernels. This is the config of those after its first. */
static inline ls_launch_config config_for_next_kernel(const ls_launch_config *how) {
    ls_launch_config next = *how;
    next.opens_graph = false;
    return next;
}

#endif
