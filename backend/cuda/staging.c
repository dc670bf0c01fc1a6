#include "backend/cuda/staging.h"

#include "kernels/uploads.h"

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum { STAGING_BUFFERS = 32, CAPACITY = 512 << 10, LARGEST = 128 << 10, ALIGNMENT = 128 };
_Static_assert(ALIGNMENT % LS_UPLOAD_ALIGNMENT == 0, "the kernel reads whole pieces");

/* One for each GPU, which lasts as long as the process. */
static struct staging_buffer {
    char *pinned;
    size_t used; /* by uploads that may not have arrived */
    struct ls_uploads unsent;
    cudaStream_t stream;
    cudaEvent_t arrival;
    atomic_int failure;
} staging_buffers[STAGING_BUFFERS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_uint pending; /* a bit for each buffer in use */

static bool open_buffer(struct staging_buffer *buffer, int ordinal) {
    const bool opened = !cudaSetDevice(ordinal) &&
                        (buffer->stream || !cudaStreamCreateWithFlags(&buffer->stream, cudaStreamNonBlocking)) &&
                        (buffer->arrival || !cudaEventCreateWithFlags(&buffer->arrival, cudaEventDisableTiming)) &&
                        !cudaHostAlloc((void **)&buffer->pinned, CAPACITY, cudaHostAllocMapped);
    if (!opened) {
        buffer->pinned = NULL;
        cudaGetLastError();
    }
    return opened;
}

static bool can_join(const struct ls_uploads *unsent, uintptr_t to, size_t size) {
    for (const struct ls_staged *other = unsent->each; other < unsent->each + unsent->count; other++) {
        if (to < (uintptr_t)other->to + other->size && (uintptr_t)other->to < to + size) {
            return false;
        }
    }
    return unsent->count < LS_MOST_UPLOADS;
}

bool ls_post_upload(int ordinal, void *to, const void *from, size_t size) {
    if (ordinal >= STAGING_BUFFERS || size == 0 || size > LARGEST) {
        return false;
    }
    struct staging_buffer *buffer = &staging_buffers[ordinal];
    pthread_mutex_lock(&lock);
    const bool takes = buffer->used + size <= CAPACITY && can_join(&buffer->unsent, (uintptr_t)to, size) &&
                       (buffer->pinned || open_buffer(buffer, ordinal));
    if (takes) {
        memcpy(buffer->pinned + buffer->used, from, size);
        buffer->unsent.each[buffer->unsent.count++] = (struct ls_staged){to, buffer->pinned + buffer->used, size};
        buffer->used += (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        pending |= 1U << ordinal;
    }
    pthread_mutex_unlock(&lock);
    return takes;
}

static bool succeeds(struct staging_buffer *buffer, int code) {
    if (code) {
        cudaGetLastError();
        buffer->failure = code;
    }
    return !code;
}

static bool send_unsent(struct staging_buffer *buffer, int ordinal) {
    const bool sent = succeeds(buffer, cudaSetDevice(ordinal)) &&
                      (!buffer->unsent.count || succeeds(buffer, ls_cuda_uploads(&buffer->unsent, buffer->stream)));
    buffer->unsent.count = 0;
    return sent;
}

int ls_await_uploads(int ordinal) {
    if (pending) {
        pthread_mutex_lock(&lock);
        for (int each = 0; each < STAGING_BUFFERS; each++) {
            struct staging_buffer *buffer = &staging_buffers[each];
            if (buffer->used && send_unsent(buffer, each)) {
                succeeds(buffer, cudaStreamSynchronize(buffer->stream));
            }
            buffer->used = 0;
        }
        pending = 0;
        pthread_mutex_unlock(&lock);
    }
    return ordinal < STAGING_BUFFERS ? staging_buffers[ordinal].failure : 0;
}

int ls_await_uploads_on(int ordinal, void *stream) {
    if (ordinal >= STAGING_BUFFERS) {
        return 0;
    }
    struct staging_buffer *buffer = &staging_buffers[ordinal];
    pthread_mutex_lock(&lock);
    if (buffer->used && send_unsent(buffer, ordinal) &&
        succeeds(buffer, cudaEventRecord(buffer->arrival, buffer->stream))) {
        succeeds(buffer, cudaStreamWaitEvent(stream, buffer->arrival, 0));
    }
    pthread_mutex_unlock(&lock);
    return buffer->failure;
}
