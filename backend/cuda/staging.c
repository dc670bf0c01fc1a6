#include "backend/cuda/staging.h"

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

enum { STAGING_BUFFERS = 32, CAPACITY = 512 << 10, LARGEST = 128 << 10, ALIGNMENT = 128 };

/* Each lasts as long as the process. */
static struct staging_buffer {
    char *pinned;
    cudaStream_t stream;
    size_t used;
} staging_buffers[STAGING_BUFFERS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_pending;

static bool is_open(struct staging_buffer *buffer) {
    return (buffer->stream || !cudaStreamCreateWithFlags(&buffer->stream, cudaStreamNonBlocking)) &&
           (buffer->pinned || !cudaHostAlloc((void **)&buffer->pinned, CAPACITY, cudaHostAllocDefault));
}

bool ls_post_upload(int ordinal, void *to, const void *from, size_t size) {
    if (ordinal >= STAGING_BUFFERS || size == 0 || size > LARGEST) {
        return false;
    }
    struct staging_buffer *buffer = &staging_buffers[ordinal];
    pthread_mutex_lock(&lock);
    bool sent = buffer->used + size <= CAPACITY && is_open(buffer);
    if (sent) {
        memcpy(buffer->pinned + buffer->used, from, size);
        sent = !cudaMemcpyAsync(to, buffer->pinned + buffer->used, size, cudaMemcpyHostToDevice, buffer->stream);
    }
    if (sent) {
        buffer->used += (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        is_pending = true;
    } else {
        cudaGetLastError();
    }
    pthread_mutex_unlock(&lock);
    return sent;
}

void ls_await_uploads(void) {
    if (!is_pending) {
        return;
    }
    pthread_mutex_lock(&lock);
    for (struct staging_buffer *buffer = staging_buffers; buffer < staging_buffers + STAGING_BUFFERS; buffer++) {
        if (buffer->used && cudaStreamSynchronize(buffer->stream)) {
            cudaGetLastError();
        }
        buffer->used = 0;
    }
    is_pending = false;
    pthread_mutex_unlock(&lock);
}
