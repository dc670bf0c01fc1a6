/* Decodes a batch while threads reduce the logits of the one before, where the host left them. */
#ifndef LS_CLI_PIPELINE_H
#define LS_CLI_PIPELINE_H

#include "cli/host/session.h"
#include "cli/logits/logprob.h"

#include <pthread.h>

enum { MOST_SEQUENCES = 16 }; /* in the cache */

struct pipeline {
    struct session session;
    int count;                          /* rows of logits in the batch being built */
    struct logprob_job jobs[MAX_BATCH]; /* by row of that batch */
    unsigned sequences[MAX_BATCH];      /* by row: a bit for each that has the token */
    int reducing_count;
    struct logprob_job reducing[MAX_BATCH];
    pthread_t thread;
    bool has_thread;
    int most_rows;     /* of logits in a batch so far */
    uint64_t checksum; /* of some of the logits being reduced */
    bool is_checking;
    bool overlaps;
    long decoded_tokens, decoded_rows, decoded_batches;
};

/* The pipeline must be zeroed, and stay where it is. */
void pipeline_open(struct pipeline *pipeline, const struct model *model, struct ls_llama_context_params params);

/* Adds a token to the batch. Its logits are computed only for a job, whose `logits` are filled in. */
void pipeline_add(struct pipeline *pipeline, int sequence, int position, int32_t token, const struct logprob_job *job);

/* Gives an empty sequence all the source's tokens, in the cache and in the batch. Both share their cells. A recurrent
 * model's source must have none in the batch. */
void pipeline_copy(struct pipeline *pipeline, int source, int sequence);

/* Empties a sequence. Each token that it has in the batch must be in another sequence too. */
void pipeline_drop(struct pipeline *pipeline, int sequence);

/* Decodes the batch, which may be empty. On return, the jobs of all batches before it are done. */
void pipeline_decode(struct pipeline *pipeline);

void pipeline_close(struct pipeline *pipeline);

#endif
