/* Stands between the plugin and a device's driver, since scratch cannot be seen through ggml's interface. */
#ifndef LS_TESTS_SPY_H
#define LS_TESTS_SPY_H

#include "tests/backend/scenarios/scenario.h"

/* A hook is shown the scratch of a launch that is about to start, and returns what the launch gets instead. */
typedef char *spy_hook(char *scratch, size_t size);

/* The hook may be NULL. spy_end returns how many launches asked for scratch in between. */
void spy_begin(ggml_backend_dev_t device, spy_hook *hook);
int spy_end(void);

/* Whether the driver's latest allocation is exactly this. */
bool spy_saw_allocation(const void *memory, size_t size);

/* Whether these bytes of the device are all 0xFF, after the work queued for the launch if called by a hook. */
bool spy_reads_nan(const void *memory, size_t size);

#endif
