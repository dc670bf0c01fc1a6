/* A wait for a queue that is put off until something else touches the device's memory. Any thread may call these. */
#ifndef LS_BACKEND_DEFERRAL_H
#define LS_BACKEND_DEFERRAL_H

#include "backend/driver.h"

/* Defers the wait for what is on the queue now. If it returns false, the caller must wait. */
bool ls_defer(struct ls_device *device, void *queue);

/* Does the deferred wait, unless it is for `next`: the queue, if any, on which the caller's own work will follow. */
void ls_finish_deferred(struct ls_device *device, const void *next);

#endif
