/* The check that a GPU's tensor cores sum bounded integers exactly. See docs/reference/support.md. */
#ifndef LS_BACKEND_SELF_CHECK_H
#define LS_BACKEND_SELF_CHECK_H

#include "backend/driver.h"

/* Checks the device and settles its tile table, unless an earlier call has. It waits for a GPU's first use, since it
 * makes a CUDA context. If the check fails or cannot run, it says why and returns false. Thread-safe. */
bool ls_self_check(struct ls_device *device);

#endif
