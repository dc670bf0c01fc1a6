/* The check of a GPU's tensor cores against kernels/numerics/mma.h. See docs/reference/support.md. */
#ifndef LS_BACKEND_SELF_CHECK_H
#define LS_BACKEND_SELF_CHECK_H

#include "backend/driver.h"

/* Settles the device's family, its table and what it does in software, unless an earlier call has. It waits for a
 * GPU's first use, since it makes a CUDA context. If it cannot run it says why and returns false. Thread-safe. */
bool ls_self_check(struct ls_device *device);

#endif
