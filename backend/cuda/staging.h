/* Small uploads to a GPU that are not waited for one by one. A host makes several before each token. */
#ifndef LS_BACKEND_CUDA_STAGING_H
#define LS_BACKEND_CUDA_STAGING_H

#include <stdbool.h>
#include <stddef.h>

/* Takes a copy of the bytes and sends them on their way, to the current GPU. If it returns false, nothing was sent. */
bool ls_post_upload(int ordinal, void *to, const void *from, size_t size);

/* Returns once all that was posted to any GPU has arrived. A copy that failed on its way has faulted its GPU, whose
 * next call says so. */
void ls_await_uploads(void);

#endif
