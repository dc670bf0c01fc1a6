/* lockstep verify: replays a receipt as one prefill. */
#ifndef LS_CLI_VERIFY_H
#define LS_CLI_VERIFY_H

#include "cli/options/options.h"

/* Prints the report and returns STATUS_EQUAL or STATUS_DIFFERENT, or fails if the receipt cannot be checked. */
int verify_receipt(const struct options *options);

#endif
