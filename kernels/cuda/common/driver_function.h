/* The CUDA driver's functions are fetched through the runtime, so that the plugin loads without libcuda. */
#ifndef LS_CUDA_COMMON_DRIVER_FUNCTION_H
#define LS_CUDA_COMMON_DRIVER_FUNCTION_H

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>
#include <string.h>

/* Fills the function pointer at `slot`. Returns 0 or a cudaError_t, whose numbers are also the driver's. */
static inline int ls_bind_driver_function(const char *name, void *slot) {
    void *address = NULL;
    enum cudaDriverEntryPointQueryResult found = cudaDriverEntryPointSymbolNotFound;
#if CUDART_VERSION >= 12050
    const cudaError_t code = cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, &found);
#else
    const cudaError_t code = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault, &found);
#endif
    memcpy(slot, (const void *)&address, sizeof address);
    return code || found == cudaDriverEntryPointSuccess ? (int)code : (int)cudaErrorCallRequiresNewerDriver;
}

#endif
