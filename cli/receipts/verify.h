/* lockstep verify: replays a receipt as one prefill. */
#ifndef LS_CLI_VERIFY_H
#define LS_CLI_VERIFY_H

#include "cli/host/session.h"
#include "cli/receipts/receipt.h"

/* Prints the report and returns STATUS_EQUAL or STATUS_DIFFERENT, or fails if the receipt cannot be checked. */
int verify_receipt(const struct options *options, const char *text);

/* Does the same on a loaded model, which has these hashed files and the receipt's settings. Returns whether the receipt
 * holds. The caller closes the session. */
bool verify_loaded(struct session *session, const struct fingerprints *files, const struct receipt *receipt);

#endif
