/* Launching a step under LOCKSTEP_GUARD, so that its scratch is guarded at the size that the step asked for. */
#ifndef LS_BACKEND_GUARD_H
#define LS_BACKEND_GUARD_H

#include "backend/memory.h"
#include "ops/ops.h"

/* `scratch` is large enough for the step's plan when its first step comes, and may be replaced. The launch
 * cannot be recorded. Returns 0 or a code of the driver. */
int ls_launch_guarded(const struct ls_device *device, struct ls_memory *scratch, const struct ls_launch *launch,
                      struct ls_launch_config how);

#endif
