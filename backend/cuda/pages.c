/* A GPU's fenced pages. Only the driver's API can leave addresses unmapped. */
#include "backend/pages.h"
#include "kernels/cuda/common/driver_function.h"

#include <pthread.h>

#define CALLS(X)                                                                                                       \
    X(cuMemGetAllocationGranularity)                                                                                   \
    X(cuMemAddressReserve)                                                                                             \
    X(cuMemAddressFree)                                                                                                \
    X(cuMemCreate)                                                                                                     \
    X(cuMemRelease)                                                                                                    \
    X(cuMemMap)                                                                                                        \
    X(cuMemUnmap)                                                                                                      \
    X(cuMemSetAccess)

#define DECLARE(name) PFN_##name##_v10020 name;
static struct { CALLS(DECLARE) } api;
static int binding_error;

static void bind_calls(void) {
#define BIND(name)                                                                                                     \
    if (!binding_error) {                                                                                              \
        binding_error = ls_bind_driver_function(#name, (void *)&api.name);                                             \
    }
    CALLS(BIND)
}

static CUmemAllocationProp memory_of(const struct ls_device *device) {
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->ordinal}};
}

/* It is 2 MiB, and the fence on each side is one page. */
static int find_page_size(const struct ls_device *device, size_t *page) {
    const CUmemAllocationProp memory = memory_of(device);
    return (int)api.cuMemGetAllocationGranularity(page, &memory, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
}

static int check_room(const struct ls_device *device, size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    size_t available = 0;
    size_t total = 0;
    cudaError_t code = cudaSetDevice(device->ordinal);
    if (!code) {
        code = cudaMemGetInfo(&available, &total);
    }
    if (!code) {
        pthread_once(&once, bind_calls);
        code = (cudaError_t)binding_error;
    }
    cudaGetLastError(); /* or a failure here would be blamed on the next launch */
    if (code) {
        return (int)code;
    }
    return size > total ? cudaErrorMemoryAllocation : 0;
}

static int back_with_memory(const struct ls_device *device, CUdeviceptr start, size_t size) {
    const CUmemAllocationProp memory = memory_of(device);
    const CUmemAccessDesc access = {.location = memory.location, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle = 0;
    CUresult code = api.cuMemCreate(&handle, size, &memory, 0);
    if (code) {
        return (int)code;
    }
    code = api.cuMemMap(start, size, 0, handle, 0);
    if (!code) {
        code = api.cuMemSetAccess(start, size, &access, 1);
        if (code) {
            api.cuMemUnmap(start, size);
        }
    }
    api.cuMemRelease(handle); /* the memory lasts as long as its mapping */
    return (int)code;
}

int ls_map_cuda_pages(const struct ls_device *device, size_t *size, void **pages) {
    size_t page = 0;
    int code = check_room(device, *size);
    if (code) {
        return code;
    }
    code = find_page_size(device, &page);
    if (code) {
        return code;
    }
    *size = (size_t)ls_round_up((int64_t)*size, (int64_t)page);
    CUdeviceptr range = 0;
    code = (int)api.cuMemAddressReserve(&range, *size + 2 * page, page, 0, 0);
    if (code) {
        return code;
    }
    code = back_with_memory(device, range + page, *size);
    if (code) {
        api.cuMemAddressFree(range, *size + 2 * page);
    }
    *pages = (void *)(uintptr_t)(range + page);
    return code;
}

void ls_unmap_cuda_pages(const struct ls_device *device, void *pages, size_t size) {
    /* Unlike cudaFree, unmapping does not wait for queued work. */
    if (cudaSetDevice(device->ordinal) || cudaDeviceSynchronize()) {
        cudaGetLastError();
    }
    size_t page = 0;
    if (!find_page_size(device, &page) && !api.cuMemUnmap((uintptr_t)pages, size)) {
        api.cuMemAddressFree((uintptr_t)pages - page, size + 2 * page);
    }
}
