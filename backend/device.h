/* The host's device object: what a device is, and which work it takes. */
#ifndef LS_BACKEND_DEVICE_H
#define LS_BACKEND_DEVICE_H

#include "backend/driver.h"

/* Completes a device that its driver has described, as LOCKSTEP<number>. */
void ls_init_device(struct ls_device *device, struct gg_registry *registry, int number);

/* Whether the node can be planned. If not, or if the host's graph varies around it, a warning says so once. */
bool ls_can_compute(const struct ls_device *device, const struct gg_tensor *node);

/* The least width, as in struct ls_reuse, at which weights in host memory are copied to the card. */
int64_t ls_narrowest_streamed(const struct ls_device *card);

/* Whether it is the last node that a scheduler on this thread has offered a card. Only its address is read. */
bool ls_was_just_offered(const struct gg_tensor *node);

#endif
