/* The timing of an encoder of images or sound. */
#ifndef LS_TIMER_ENCODING_H
#define LS_TIMER_ENCODING_H

#include "cli/host/encoder.h"

struct encoding {
    struct encoder encoder;
    struct medium medium;
};

/* Loads the model's encoder, and encodes a large image once, or a long sound if it takes no images. */
void encoding_open(struct encoding *encoding, const struct model *model);
void encoding_close(struct encoding *encoding);

/* Prints the embeddings a second of each repetition, and their number. Preparing the medium is not timed. */
void encoding_time(struct encoding *encoding, int warm_up, int repetitions);

#endif
