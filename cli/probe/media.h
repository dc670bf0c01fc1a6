/* The probe's image and sound, and the comparison of their embeddings from several encodings. */
#ifndef LS_CLI_MEDIA_H
#define LS_CLI_MEDIA_H

#include "cli/host/placement.h"
#include "cli/probe/chain.h"

enum { MOST_ENCODINGS = 3 };

struct probed_medium {
    struct medium medium;
    int encoding_count;
    struct comparison encodings[MOST_ENCODINGS];
    struct digest hash; /* of the embeddings, and the chain behind them */
};

struct media {
    struct encoder encoder;
    int count;
    struct probed_medium list[MEDIUM_KINDS];
};

/* Encodes each kind of medium that the model's encoder takes. Its nodes that run elsewhere join the placement's. */
void media_encode(const struct model *model, struct placement *placement, struct media *media);
void media_free(const struct media *media);

#endif
