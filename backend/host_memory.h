/* How much memory the host has, in bytes. */
#ifndef LS_BACKEND_HOST_MEMORY_H
#define LS_BACKEND_HOST_MEMORY_H

#include <stddef.h>

size_t ls_physical_memory(void);

/* With the page cache, which the kernel gives up on demand. It is `otherwise` if the kernel does not say. */
size_t ls_available_memory(size_t otherwise);

#endif
