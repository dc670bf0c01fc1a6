/* LOCKSTEP_CPU, the device that computes on the CPU with the weights and caches that lie in host memory. Its type is
 * ACCEL, so llama.cpp opens it in every context, after the GPUs and before its own CPU backend. */
#ifndef LS_BACKEND_ACCEL_H
#define LS_BACKEND_ACCEL_H

#include "backend/driver.h"

/* Makes the listed device, which takes no work itself: each backend that it opens has a device of its own. That
 * works with the cards whose backends the thread has just opened. With none it stays idle, so a context on other devices
 * runs as it would without the plugin. */
struct gg_device *ls_make_accel(const struct ls_device *reference);

#endif
