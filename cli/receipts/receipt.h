/* A receipt, and its JSON. docs/guide/receipts.md defines the format. */
#ifndef LS_CLI_RECEIPT_H
#define LS_CLI_RECEIPT_H

#include "cli/common/json.h"
#include "cli/logits/sampler.h"
#include "cli/receipts/fingerprint.h"
#include "cli/receipts/text.h"

#define RECEIPT_FORMAT "lockstep-receipt"
enum { RECEIPT_VERSION = 2, RECEIPT_MOST_BYTES = 32 << 20, RECEIPT_MOST_CONTEXT = 1 << 20 };

struct step {
    int32_t token;
    struct digest logits; /* those that the token was drawn from */
};

/* It owns its lists and its JSON values. Its strings lie in `source`, or are another's. */
struct receipt {
    int numerics_version;
    const char *family;
    struct fingerprints model;
    struct fingerprints adapters;
    const char *cache_type_k;
    const char *cache_type_v;
    bool flash_attention;
    int context;
    int most_steps; /* record's --tokens */
    struct sampling sampling;
    struct tokens prompt;
    struct step *steps;
    int step_count;
    struct digest digest; /* as read; receipt_digest gives what it should be */
    json_object *notes;   /* unchecked; may be NULL */
    json_object *source;
};

/* Fails with the cause unless the file's text is a whole receipt, of a known version and within the limits. */
struct receipt receipt_parse(const char *path, const char *text);

/* Whether the text, which has no byte order mark, is one JSON object that calls itself a receipt of any version. */
bool receipt_is_in(const char *text);

/* The file's text, with the right digest. The caller frees it. */
char *receipt_text(const struct receipt *receipt);

/* Covers all but the notes, and does not depend on how the file was spaced or ordered. */
struct digest receipt_digest(const struct receipt *receipt);

void receipt_free(struct receipt *receipt);

/* Reads a prompt that is given as a JSON list of token ids, with or without its brackets. */
struct tokens receipt_parse_prompt(const char *text);

/* Whether it is "any", or one of the families of GPUs that had bits of their own in numerics 1. */
bool receipt_is_family(const char *name);
bool receipt_is_numerics1_family(const char *name);

#endif
