/* Decodes a batch while threads reduce the logits of the one before, where the host left them. */
#ifndef LS_CLI_PIPELINE_H
#define LS_CLI_PIPELINE_H

#include "cli/host/session.h"
#include "cli/logits/logprob.h"

#include <pthread.h>

struct pipeline {
    struct session session;
    int count;                          /* rows of logits in the batch being built */
    struct logprob_job jobs[MAX_BATCH]; /* by row of that batch */
    int reducing_count;
    struct logprob_job reducing[MAX_BATCH];
    pthread_t thread;
    bool has_thread;
    int most_rows;     /* of logits in a batch so far */
    uint64_t checksum; /* of some of the logits being reduced */
    bool is_checking;
    bool overlaps;
    long decoded_tokens, decoded_rows;
};

/* The pipeline must be zeroed, and stay where it is. */
void pipeline_open(struct pipeline *pipeline, const struct model *model, struct ls_llama_context_params params);

/* Adds a token to the batch. Its logits are computed only for a job, whose `logits` are filled in. */
void pipeline_add(struct pipeline *pipeline, int sequence, int position, int32_t token, const struct logprob_job *job);

/* Decodes the batch, which may be empty. On return, the jobs of all batches before it are done. */
void pipeline_decode(struct pipeline *pipeline);

void pipeline_close(struct pipeline *pipeline);

#endif
