/* lockstep doctor: what is installed, whether it works, and what to do where it does not. */
#ifndef LS_CLI_DOCTOR_H
#define LS_CLI_DOCTOR_H

#include "cli/options/options.h"

/* Prints the report. Returns 0, or 1 if it found a problem. */
int doctor_examine(const struct options *options);

#endif
