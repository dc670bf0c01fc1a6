/* lockstep record: generates text one token at a time, and writes its receipt. */
#ifndef LS_CLI_RECORD_H
#define LS_CLI_RECORD_H

#include "cli/host/session.h"
#include "cli/receipts/receipt.h"

/* Prints the text on stdout and returns 0, or fails. */
int record_generation(const struct options *options);

/* Its two halves, for a caller that has loaded the model and sets the receipt's prompt between them. The first needs
 * no host. The second prints the text and writes the file. The caller closes the session and frees the receipt. */
void record_prepare(const struct options *options, struct receipt *receipt);
void record_loaded(struct session *session, struct receipt *receipt);

#endif
