/* LOCKSTEP_CPU, the device that computes on the CPU with the weights and caches that lie in host memory. Its type is
 * ACCEL, so llama.cpp opens it in every context, after the GPUs and before its own CPU backend. */
#ifndef LS_BACKEND_ACCEL_H
#define LS_BACKEND_ACCEL_H

#include "backend/driver.h"

/* Makes the listed device, which takes no work itself: each backend that it opens has a device of its own. */
struct gg_device *ls_make_accel(const struct ls_device *reference);
void ls_free_accel(struct ls_device *device);

/* Tells of a backend that this thread has opened on another of the plugin's devices, or with NULL has closed. The next
 * ACCEL backend works with that card. With none it stays idle, so a context on other devices runs as it would without
 * the plugin. */
void ls_note_card(const struct ls_device *card);

void ls_note_accel_split(const struct gg_graph *split);

/* The least width, as in struct ls_reuse, at which weights in host memory are copied to the card. */
int64_t ls_narrowest_streamed(const struct ls_device *card);

#endif
