/* The faults of llama.cpp that break the promise of one answer, and the settings that avoid them. */
#ifndef LS_CLI_FAULTS_H
#define LS_CLI_FAULTS_H

#include "tools/cli/traits.h"

struct launch {
    const struct tool *tool;
    const char *ggml_version;
    struct traits model;
    struct traits draft;
};

/* Gives the tool the cure of each fault that it would meet, or warns if its user chose otherwise. One line each. */
void faults_cure(const struct launch *launch);

/* A routed model inherits the cures in [*], which are for a model that may be of any kind. This takes back those
 * that the model has no need of. */
void faults_undo_inherited(const struct tool *tool, const struct tool *any_model);

#endif
