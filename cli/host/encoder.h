/* A model's encoder of images or sound, and the seeded media that it is tried on. */
#ifndef LS_CLI_ENCODER_H
#define LS_CLI_ENCODER_H

#include "cli/host/session.h"

enum medium_kind { MEDIUM_IMAGE, MEDIUM_SOUND, MEDIUM_KINDS };
/* The twin has the small one's size, and other noise. */
enum medium_size { MEDIUM_SMALL, MEDIUM_OTHER, MEDIUM_LARGE, MEDIUM_TWIN };

struct encoder {
    void *handle;
    const struct model *model;
    void *device;
};

/* Loads the encoder that the model's options name. The observer may be NULL. */
struct encoder encoder_load(const struct model *model, ls_llama_observer observer, void *observer_data);
bool encoder_takes(const struct encoder *encoder, enum medium_kind kind);
void encoder_free(const struct encoder *encoder);

/* An image or a sound as a prompt: chunks of embeddings, and the tokens that the model wants around them. */
struct medium {
    const char *name;
    const struct encoder *encoder;
    void *chunks;
    int tokens;        /* of all chunks */
    int positions;     /* that they take: fewer, if an image's lie in a plane */
    int least_batch;   /* the most tokens that attend to one another, and so must share a batch */
    int rows;          /* of embeddings */
    size_t width;      /* of a row */
    float *embeddings; /* [rows][width], once it is encoded */
};

/* Noise that the probe's seed decides. The encoder must outlive the medium. */
struct medium medium_draw(const struct encoder *encoder, enum medium_kind kind, enum medium_size size);
void medium_encode(struct medium *medium);
/* Encodes it in one batch behind a medium of its size. Returns false if the host does not batch them. */
bool medium_encode_behind(struct medium *medium, const struct medium *twin);

/* Decodes it behind the session's prefix, in batches of `block` tokens where the model allows that. */
void medium_decode(const struct medium *medium, struct session *session, int block);
void medium_free(const struct medium *medium);

#endif
