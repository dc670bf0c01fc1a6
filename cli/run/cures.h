/* Applies the table of the host's faults to a tool. */
#ifndef LS_CLI_CURES_H
#define LS_CLI_CURES_H

#include "cli/run/faults.h"

/* Gives the tool the cure of each fault that it would meet, or warns if its user chose otherwise. One line each. */
void cures_apply(const struct launch *launch);

/* A routed model inherits the cures in [*], which are for a model that may be of any kind. This takes back those
 * that the model has no need of. */
void cures_undo_inherited(const struct tool *tool, const struct tool *any_model);

#endif
