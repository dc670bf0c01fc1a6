/* Runs one launch under LOCKSTEP_GUARD, so that its scratch is guarded at the size that it asked for. */
#ifndef LS_BACKEND_GUARD_H
#define LS_BACKEND_GUARD_H

#include "backend/memory.h"
#include "ops/ops.h"

/* `scratch` is large enough for the whole plan when the plan's first launch comes, and may be replaced. This cannot be
 * captured in a CUDA graph. Returns 0 or a code of the driver. */
int ls_launch_guarded(const struct ls_device *device, struct ls_memory *scratch, const struct ls_launch *launch,
                      struct ls_launch_config how);

#endif
