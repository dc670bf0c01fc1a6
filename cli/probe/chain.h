/* The chain: a draw's logits from one-token decoding, and the comparison of a schedule with them. */
#ifndef LS_CLI_CHAIN_H
#define LS_CLI_CHAIN_H

#include "cli/common/digest.h"
#include "cli/host/schedule.h"

/* A report shows this many digits of the SHA-256 of its chains. */
enum { CHAIN_HASH_DIGITS = 16 };

struct chain {
    struct draw draw;
    size_t width;
    float *logits; /* [draw.length][width]; the caller frees it */
};

struct comparison {
    char name[32];
    const struct schedule *schedule; /* NULL if the rows are an encoder's embeddings */
    struct draw draw;
    int rows;
    int differing;
    int first_differing;   /* index in the draw */
    double max_difference; /* infinite if a differing logit is not finite */
    bool skipped;          /* the model's cache cannot follow the schedule */
};

/* An empty comparison. The medium's name may be NULL. */
struct comparison comparison_named(const char *medium, const char *name);
void comparison_add(struct comparison *result, int index, const float *expected, const float *actual, size_t width);

/* Fails on logits that would make equality meaningless: NaN, or the same value everywhere. */
struct chain chain_decode(struct session *session, struct draw draw);

void chain_hash(const struct chain *chain, SHA256_CTX *hash);

/* Plays the chain's first `length` tokens under the schedule. */
struct comparison chain_compare(const struct chain *chain, struct session *session, const char *name,
                                const struct schedule *schedule, int length);

#endif
