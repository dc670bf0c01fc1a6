/* The build without vectors runs the plain kernels where the others have tuned ones. */
#include "kernels/cpu/reference/reference.h"

#ifndef LS_VECTOR_BYTES
#define PLAIN_KERNEL(name, args_type)                                                                                  \
    int LS_VARIANT(name)(const struct args_type *args, const struct ls_launch_config *how) {                           \
        return ls_reference_##name(args, how);                                                                         \
    }
LS_PLAIN_KERNELS(PLAIN_KERNEL)
#endif
