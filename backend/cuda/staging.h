/* Small uploads to a GPU that are gathered and sent together. A host makes several before each token.
 *
 * Each int is 0 or a cudaError_t. Once an upload to a GPU has been lost, every later answer for that GPU says so. */
#ifndef LS_BACKEND_CUDA_STAGING_H
#define LS_BACKEND_CUDA_STAGING_H

#include <stdbool.h>
#include <stddef.h>

/* Takes a copy of the bytes, which go with the next call of either function below. If it returns false, it took none. */
bool ls_post_upload(int ordinal, void *to, const void *from, size_t size);

/* Returns once all that was posted to any GPU has arrived. It may change the current GPU. */
int ls_await_uploads(int ordinal);

/* The same for this GPU's uploads, but the stream waits in place of the caller. The stream may not be capturing. */
int ls_await_uploads_on(int ordinal, void *stream);

#endif
