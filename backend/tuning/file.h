/* A card's tuning file, which `lockstep tune` writes. docs/guide/tuning.md gives its place and its format. */
#ifndef LS_BACKEND_TUNING_FILE_H
#define LS_BACKEND_TUNING_FILE_H

#include "backend/driver.h"
#include "include/tuner.h"

/* Takes all of the file's choices or none, and says which in device->tuning. The device must have its table. */
void ls_read_tuning(struct ls_device *device);

const struct ls_tuner *ls_tuner(void);

#endif
