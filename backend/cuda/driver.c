/* A GPU, through the CUDA runtime. */
#include "backend/driver.h"
#include "backend/cuda/staging.h"
#include "backend/host_memory.h"
#include "backend/pages.h"
#include "env/log.h"

#include <cuda_runtime_api.h>
#include <stdio.h>

/* The runtime also keeps each failure for the next cudaGetLastError, where it would be blamed on a launch. */
static int checked(cudaError_t code) {
    if (code != cudaSuccess) {
        cudaGetLastError();
    }
    return (int)code;
}

/* Every call but `post` and `replay` begins here, so none can overtake a posted upload. */
static int select_device(const struct ls_device *device) {
    const int code = ls_await_uploads(device->ordinal);
    return code ? code : checked(cudaSetDevice(device->ordinal));
}

/* The code of the selection if that failed, and else of the call. Each is made at most once. */
static _Thread_local int selection;
#define ON_DEVICE(device, call) ((selection = select_device(device)) ? selection : checked(call))

static const char *explain(int code) {
    return cudaGetErrorString((cudaError_t)code);
}

/* On an integrated GPU, CUDA counts the page cache as used, and a model that was just read fills that. */
static void memory(const struct ls_device *device, size_t *available, size_t *total) {
    if (ON_DEVICE(device, cudaMemGetInfo(available, total))) {
        *available = *total = 0;
    } else if (device->card.is_integrated) {
        *available = (size_t)ls_min((int64_t)ls_available_memory(*available), (int64_t)*total);
    }
}

static int allocate(const struct ls_device *device, size_t size, void **block) {
    return ON_DEVICE(device, cudaMalloc(block, size));
}

static void release(const struct ls_device *device, void *block) {
    (void)ON_DEVICE(device, cudaFree(block));
}

static void *allocate_pinned(const struct ls_device *device, size_t size) {
    void *block = NULL;
    return ON_DEVICE(device, cudaHostAlloc(&block, size, cudaHostAllocPortable | cudaHostAllocMapped)) ? NULL : block;
}

static void release_pinned(void *block) {
    checked(cudaFreeHost(block));
}

static int drain(const struct ls_device *device, void *queue) {
    return ON_DEVICE(device, cudaStreamSynchronize(queue));
}

static int fill(const struct ls_device *device, void *queue, void *block, uint8_t value, size_t size) {
    cudaStream_t stream = queue ? queue : cudaStreamPerThread;
    const int code = ON_DEVICE(device, cudaMemsetAsync(block, value, size, stream));
    if (code || queue) {
        return code;
    }
    return drain(device, stream);
}

static int transfer(const struct ls_device *device, void *queue, const struct ls_transfer *rows) {
    cudaStream_t stream = queue ? queue : cudaStreamPerThread;
    int code = 0;
    /* The two-dimensional copy takes only pitches that cover a row and fit 31 bits. */
    const size_t shorter = rows->to_pitch < rows->from_pitch ? rows->to_pitch : rows->from_pitch;
    if (rows->rows > 1 && shorter >= rows->size && (rows->to_pitch | rows->from_pitch) <= INT32_MAX) {
        code = ON_DEVICE(device, cudaMemcpy2DAsync(rows->to, rows->to_pitch, rows->from, rows->from_pitch, rows->size,
                                                   rows->rows, cudaMemcpyDefault, stream));
    } else {
        for (size_t row = 0; row < rows->rows && !code; row++) {
            code = ON_DEVICE(device, cudaMemcpyAsync((char *)rows->to + row * rows->to_pitch,
                                                     (const char *)rows->from + row * rows->from_pitch, rows->size,
                                                     cudaMemcpyDefault, stream));
        }
    }
    if (code || queue) {
        return code;
    }
    return drain(device, stream);
}

static bool post(const struct ls_device *device, const struct ls_transfer *upload) {
    return upload->rows == 1 && ls_post_upload(device->ordinal, upload->to, upload->from, upload->size);
}

static bool is_pinned(const void *host_memory) {
    struct cudaPointerAttributes attributes;
    return !checked(cudaPointerGetAttributes(&attributes, host_memory)) && attributes.type == cudaMemoryTypeHost;
}

static int open_queue(const struct ls_device *device, void **queue) {
    return ON_DEVICE(device, cudaStreamCreateWithFlags((cudaStream_t *)queue, cudaStreamNonBlocking));
}

static void close_queue(const struct ls_device *device, void *queue) {
    (void)ON_DEVICE(device, cudaStreamDestroy(queue));
}

static int launch(const struct ls_device *device, int kernel, const union ls_kernel_args *args,
                  const struct ls_launch_config *asked) {
    /* A table that LOCKSTEP_TILES forces keeps the limits of its own card. */
    struct ls_launch_config how = *asked;
    how.pdl &= ls_table_has_pdl(device->target.table);
    how.shared = ls_table_shared(device->target.table);
#define LAUNCH(name, type)                                                                                             \
    case LS_KERNEL_##name: return ON_DEVICE(device, (cudaError_t)ls_cuda_##name(&args->name, &how));
    switch (kernel) {
        LS_KERNELS(LAUNCH)
    default: return cudaErrorInvalidValue;
    }
}

static int run_trial(const struct ls_device *device, enum ls_instruction instruction, struct ls_trial *trial) {
    struct {
        struct ls_trial trial;
        struct ls_trace trace;
    } *pinned = NULL;
    int code = ON_DEVICE(device, cudaHostAlloc((void **)&pinned, sizeof *pinned, cudaHostAllocMapped));
    if (code) {
        return code;
    }
    const struct ls_launch_config how = {.queue = cudaStreamPerThread, .trace = &pinned->trace};
    pinned->trial = *trial;
    code = checked((cudaError_t)ls_cuda_trial(instruction, &pinned->trial, &how));
    if (!code) {
        code = drain(device, how.queue);
    }
    *trial = pinned->trial;
    release_pinned(pinned);
    return code;
}

static void *new_event(const struct ls_device *device) {
    cudaEvent_t event = NULL;
    return ON_DEVICE(device, cudaEventCreateWithFlags(&event, cudaEventDisableTiming)) ? NULL : event;
}

static void free_event(void *event) {
    checked(cudaEventDestroy(event));
}

static int signal_event(const struct ls_device *device, void *queue, void *event) {
    return ON_DEVICE(device, cudaEventRecord(event, queue));
}

static int await_event(const struct ls_device *device, void *queue, void *event) {
    return ON_DEVICE(device, queue ? cudaStreamWaitEvent(queue, event, 0) : cudaEventSynchronize(event));
}

static int begin_capture(const struct ls_device *device, void *queue) {
    return ON_DEVICE(device, cudaStreamBeginCapture(queue, cudaStreamCaptureModeRelaxed));
}

static void *end_capture(void *queue) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t cuda_graph = NULL;
    if (checked(cudaStreamEndCapture(queue, &graph))) {
        return NULL;
    }
    if (checked(cudaGraphInstantiate(&cuda_graph, graph, 0))) {
        cuda_graph = NULL;
    } else {
        checked(cudaGraphUpload(cuda_graph, queue));
    }
    checked(cudaGraphDestroy(graph));
    return cuda_graph;
}

static int replay(const struct ls_device *device, void *queue, void *cuda_graph) {
    int code = checked(cudaSetDevice(device->ordinal));
    code = code ? code : ls_await_uploads_on(device->ordinal, queue);
    return code ? code : checked(cudaGraphLaunch(cuda_graph, queue));
}

static void free_cuda_graph(void *cuda_graph) {
    checked(cudaGraphExecDestroy(cuda_graph));
}

static const struct ls_driver driver = {
    .explain = explain,
    .memory = memory,
    .allocate = allocate,
    .release = release,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pinned,
    .map_pages = ls_map_cuda_pages,
    .unmap_pages = ls_unmap_cuda_pages,
    .fill = fill,
    .transfer = transfer,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .drain = drain,
    .launch = launch,
    .post = post,
    .is_pinned = is_pinned,
    .run_trial = run_trial,
    .new_event = new_event,
    .free_event = free_event,
    .signal = signal_event,
    .await = await_event,
    .begin_capture = begin_capture,
    .end_capture = end_capture,
    .replay = replay,
    .free_cuda_graph = free_cuda_graph,
};

/* By default a thread sleeps while it waits for a GB10, and waking slows every token. Other GPUs are waited for by
 * spinning already, or as a Jetson's power profile says. A failure here only costs speed. */
static void spin_on_gb10(const struct ls_device *device) {
    if (device->card.capability == 121) {
        checked(cudaInitDevice(device->ordinal, cudaDeviceScheduleSpin, cudaInitDeviceFlagsAreValid));
    }
}

int ls_find_cuda_devices(struct ls_device devices[LS_MAX_DEVICES], const char **why) {
    static const struct ls_code built[] = {LS_CODES, {0, 0}};
    int present = 0;
    int usable = 0;
    const int code = checked(cudaGetDeviceCount(&present));
    *why = code == cudaErrorInsufficientDriver ? "there is no NVIDIA driver, or it is too old for this build"
           : code                              ? explain(code)
                                               : "this build has code for none of the GPUs";
    for (int ordinal = 0; !code && ordinal < present && usable < LS_MAX_DEVICES; ordinal++) {
        struct cudaDeviceProp gpu;
        if (checked(cudaGetDeviceProperties(&gpu, ordinal))) {
            continue;
        }
        struct ls_card card = {.capability = gpu.major * 10 + gpu.minor,
                               .shared = (int)gpu.sharedMemPerBlockOptin,
                               .is_integrated = gpu.integrated};
        checked(cudaDriverGetVersion(&card.driver));
        if (!ls_find_code(&card, built, ordinal, gpu.name)) {
            continue;
        }
        struct ls_device *device = &devices[usable++];
        device->driver = &driver;
        device->ordinal = ordinal;
        device->card = card;
        device->target = (struct ls_target){.sm_count = gpu.multiProcessorCount};
        snprintf(device->description, sizeof device->description, "%s", gpu.name);
        snprintf(device->bus_id, sizeof device->bus_id, "%04x:%02x:%02x.0", gpu.pciDomainID, gpu.pciBusID,
                 gpu.pciDeviceID);
        spin_on_gb10(device);
    }
    return usable;
}
