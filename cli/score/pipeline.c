/* llama.cpp has one buffer for logits, which a decode overwrites once its graph has run. Copying them out would take
 * as long as reducing them. So the evaluation callback holds the decode at the graph's last node until the threads have
 * finished. No host promises to leave the buffer alone until then, so the first decodes do not overlap and only check
 * that this one does. */
#include "cli/score/pipeline.h"

#include "cli/common/hash.h"
#include "cli/common/util.h"
#include "env/log.h"

#include <string.h>

static void *reduce(void *data) {
    const struct pipeline *pipeline = data;
    logprob_compute(pipeline->reducing, pipeline->reducing_count, pipeline->session.model->vocabulary, core_count());
    return NULL;
}

static void wait_for_jobs(struct pipeline *pipeline) {
    if (pipeline->has_thread) {
        pthread_join(pipeline->thread, NULL);
    }
    pipeline->has_thread = false;
}

static uint64_t checksum_of(const struct pipeline *pipeline) {
    return hash_bytes(0, pipeline->reducing[0].logits, (size_t)pipeline->session.model->vocabulary * sizeof(float));
}

static bool hold_logits(struct ls_llama_tensor *node, bool ask, void *data) {
    struct pipeline *pipeline = data;
    if (ask) {
        return strcmp(node->name, "result_output") == 0;
    }
    wait_for_jobs(pipeline);
    if (pipeline->is_checking) {
        pipeline->overlaps = checksum_of(pipeline) == pipeline->checksum;
        pipeline->is_checking = false;
    }
    return true;
}

void pipeline_open(struct pipeline *pipeline, const struct model *model, struct ls_llama_context_params params) {
    /* Another backend's bits may depend on the callback, and so may what the host's expert cache does. */
    if (model->devices->numerics_version && !model->options->moe_cache) {
        params.cb_eval = hold_logits;
        params.cb_eval_user_data = pipeline;
    }
    pipeline->session.model = model;
    session_open(&pipeline->session, &params);
}

void pipeline_add(struct pipeline *pipeline, int sequence, int position, int32_t token, const struct logprob_job *job) {
    /* One of these models gives the right logits only if a batch asks for all. */
    const bool wants_logits = job || pipeline->session.model->graph_varies;
    const int row = session_add(&pipeline->session, sequence, position, token, wants_logits);
    pipeline->jobs[row] = job ? *job : (struct logprob_job){0};
    pipeline->sequences[row] = 1U << sequence;
    pipeline->count += wants_logits;
}

void pipeline_copy(struct pipeline *pipeline, int source, int sequence) {
    ls_llama.llama_memory_seq_cp(pipeline->session.memory, source, sequence, -1, -1);
    for (int row = 0; row < pipeline->session.count; row++) {
        pipeline->sequences[row] |= (pipeline->sequences[row] >> source & 1) << sequence;
    }
}

void pipeline_drop(struct pipeline *pipeline, int sequence) {
    if (!session_truncate(&pipeline->session, sequence, 0)) {
        fail("llama.cpp cannot drop a finished sequence from its cache");
    }
    for (int row = 0; row < pipeline->session.count; row++) {
        pipeline->sequences[row] &= ~(1U << sequence);
    }
}

static void decode_batch(struct pipeline *pipeline) {
    int32_t counts[MAX_BATCH] = {0};
    int32_t ids[MAX_BATCH][MOST_SEQUENCES];
    int32_t *lists[MAX_BATCH];
    for (int row = 0; row < pipeline->session.count; row++) {
        lists[row] = ids[row];
        for (unsigned rest = pipeline->sequences[row]; rest; rest &= rest - 1) {
            ids[row][counts[row]++] = __builtin_ctz(rest);
        }
    }
    session_decode_shared(&pipeline->session, counts, lists);
}

static void start_jobs(struct pipeline *pipeline, int tokens) {
    pipeline->reducing_count = 0;
    for (int row = 0; row < tokens; row++) {
        if (pipeline->jobs[row].result) {
            pipeline->jobs[row].logits = session_logits(&pipeline->session, row);
            pipeline->reducing[pipeline->reducing_count++] = pipeline->jobs[row];
        }
    }
    if (pipeline->reducing_count > 0) {
        pipeline->has_thread = pthread_create(&pipeline->thread, NULL, reduce, pipeline) == 0;
        if (!pipeline->has_thread) {
            reduce(pipeline);
        }
    }
}

void pipeline_decode(struct pipeline *pipeline) {
    const int tokens = pipeline->session.count;
    const bool may_move = pipeline->count > pipeline->most_rows; /* the host replaces its buffer by a larger one */
    if (may_move || !pipeline->overlaps) {
        wait_for_jobs(pipeline);
    }
    pipeline->is_checking = !may_move && !pipeline->overlaps && pipeline->reducing_count > 0;
    pipeline->checksum = pipeline->is_checking ? checksum_of(pipeline) : 0;
    if (tokens > 0) {
        decode_batch(pipeline);
    }
    wait_for_jobs(pipeline);
    start_jobs(pipeline, tokens);
    pipeline->most_rows = may_move ? pipeline->count : pipeline->most_rows;
    pipeline->decoded_tokens += tokens;
    pipeline->decoded_rows += pipeline->count;
    pipeline->decoded_batches += tokens > 0;
    pipeline->count = 0;
}

void pipeline_close(struct pipeline *pipeline) {
    wait_for_jobs(pipeline);
    ls_log(LS_LOG_PLAN, "decoded %ld tokens, %ld of them with logits, in %ld batches, %s overlap",
           pipeline->decoded_tokens, pipeline->decoded_rows, pipeline->decoded_batches,
           pipeline->overlaps ? "with" : "without");
    session_close(&pipeline->session);
}
