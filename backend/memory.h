/* An allocation of device memory, placed and filled as LOCKSTEP_GUARD says. */
#ifndef LS_BACKEND_MEMORY_H
#define LS_BACKEND_MEMORY_H

#include "backend/driver.h"

enum { LS_NAN_BYTE = 0xFF }; /* a float of any width that is made of these is NaN */

struct ls_memory {
    char *data;  /* NULL when nothing is held */
    size_t size; /* as asked for, rounded up to the 16 bytes that kernels read at once */
    void *pages; /* the mapping that holds the data, or NULL if there is no fence */
    size_t mapped;
    bool is_borrowed; /* it is the host's to free */
};

/* Returns 0, or a code of the driver, and then holds nothing. */
int ls_acquire(const struct ls_device *device, size_t size, struct ls_memory *memory);
void ls_release(const struct ls_device *device, struct ls_memory *memory);

/* What the host should align tensors to. */
size_t ls_tensor_alignment(void);

/* For the message of a failed ls_acquire: "", or the words that bring in the guard. */
const char *ls_fence_note(void);

#endif
