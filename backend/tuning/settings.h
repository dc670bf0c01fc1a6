/* What can be tuned, by name. An option is one of a list that is compiled in, so no tuning file can bring a tile that
 * compat/tiles/guard.cu has not checked. */
#ifndef LS_BACKEND_TUNING_SETTINGS_H
#define LS_BACKEND_TUNING_SETTINGS_H

#include "compat/tiles/tiles.h"
#include "include/tuner.h"

/* Settings are numbered from 0. Returns false past the last. */
bool ls_setting_of(const struct ls_target *target, int number, struct ls_setting *setting);

/* Takes a setting and an option that ls_setting_of has listed. */
void ls_choose_option(struct ls_target *target, int number, int option);

#endif
