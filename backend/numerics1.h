/* The devices that replay receipts of numerics 1. They run on the CPU, and are not listed. */
#ifndef LS_BACKEND_NUMERICS1_H
#define LS_BACKEND_NUMERICS1_H

#include "backend/driver.h"

/* Makes one for each family, from the reference device. */
void ls_make_numerics1_devices(const struct ls_device *reference);

/* NULL if there is no such family. */
struct ls_device *ls_numerics1_device(const char *family);

/* NULL for any other device. */
const char *ls_numerics1_family(const struct ls_device *device);

#endif
