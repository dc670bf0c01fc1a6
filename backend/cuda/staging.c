#include "backend/cuda/staging.h"

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

enum { MAILBOXES = 32, CAPACITY = 512 << 10, LARGEST = 128 << 10, ALIGNMENT = 128 };

/* Each lasts as long as the process. */
static struct mailbox {
    char *pinned;
    cudaStream_t stream;
    size_t used;
} mailboxes[MAILBOXES];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_pending;

static bool is_open(struct mailbox *box) {
    return (box->stream || !cudaStreamCreateWithFlags(&box->stream, cudaStreamNonBlocking)) &&
           (box->pinned || !cudaHostAlloc((void **)&box->pinned, CAPACITY, cudaHostAllocDefault));
}

bool ls_post_upload(int ordinal, void *to, const void *from, size_t size) {
    if (ordinal >= MAILBOXES || size == 0 || size > LARGEST) {
        return false;
    }
    struct mailbox *box = &mailboxes[ordinal];
    pthread_mutex_lock(&lock);
    bool sent = box->used + size <= CAPACITY && is_open(box);
    if (sent) {
        memcpy(box->pinned + box->used, from, size);
        sent = !cudaMemcpyAsync(to, box->pinned + box->used, size, cudaMemcpyHostToDevice, box->stream);
    }
    if (sent) {
        box->used += (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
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
    for (struct mailbox *box = mailboxes; box < mailboxes + MAILBOXES; box++) {
        if (box->used && cudaStreamSynchronize(box->stream)) {
            cudaGetLastError();
        }
        box->used = 0;
    }
    is_pending = false;
    pthread_mutex_unlock(&lock);
}
