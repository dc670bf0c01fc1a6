/* Small uploads that one kernel makes together. A copy of its own would cost each some microseconds. */
#ifndef LS_KERNELS_UPLOADS_H
#define LS_KERNELS_UPLOADS_H

#include <stddef.h>

enum { LS_MOST_UPLOADS = 16, LS_UPLOAD_ALIGNMENT = 16 };

/* The source is aligned, and lies in host memory that kernels can reach. */
struct ls_staged {
    char *to;
    const char *from;
    size_t size;
};

/* No two destinations overlap. */
struct ls_uploads {
    struct ls_staged each[LS_MOST_UPLOADS];
    int count;
};

#ifdef __cplusplus
extern "C" {
#endif

/* Returns 0 or a cudaError_t. */
int ls_cuda_uploads(const struct ls_uploads *uploads, void *queue);

#ifdef __cplusplus
}
#endif

#endif
