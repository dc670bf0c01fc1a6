/* What record and verify have in common: a model that is set up as a receipt says, and a step of it. */
#ifndef LS_CLI_GENERATION_H
#define LS_CLI_GENERATION_H

#include "cli/host/session.h"
#include "cli/receipts/receipt.h"

/* Drops the options that choose devices or leave weights off them. A device of numerics 1 must compute alone. */
void generation_confine_to_cpu(struct options *options);

/* Opens the host and starts the devices that give this family's bits, which for "any" or NULL are those of the options.
 * Fails as generation_family does. */
void generation_open(struct options *options, const char *family, struct devices *devices);

/* The family that the devices' receipts name. Fails unless they are Lockstep's and batch-invariant. */
const char *generation_family(const struct devices *devices);

/* The first line of a report. */
void generation_print_device(const struct devices *devices);

/* Fails if any of the model's work leaves the devices. */
void generation_require_placement(const struct model *model);

/* The longest context of a receipt. It also bounds the cache that a stranger's receipt can ask for. */
int generation_most_context(const struct model *model);

/* Fails if the receipt's tokens or its length are not the model's. */
void generation_check(const struct model *model, const struct receipt *receipt);

/* Makes the context of a receipt that has passed that check. */
void generation_begin(struct session *session, const struct receipt *receipt);

/* What the logits in this row of the batch give as the receipt's step number `index`. */
struct step generation_step(const struct session *session, int row, const struct receipt *receipt, int index);

void generation_end(struct session *session);

#endif
