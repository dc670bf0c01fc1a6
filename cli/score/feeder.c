/* Each passage of a batch is a sequence of its own in one shared cache, and only the last can go on into the next
 * batch. A recurrent state or a sliding window cannot be cut back to a prefix. So where a later passage will branch
 * off, the whole sequence is copied to one that stays as it is. A copy shares its cells, and its tokens in the batch,
 * which therefore goes on. But a recurrent state exists only once its tokens are decoded, so there the batch ends. */
#include "cli/score/feeder.h"

#include "cli/common/util.h"

#include <string.h>

enum { MOST_RECURRENT_SEQUENCES = 4 }; /* the state of each can take hundreds of megabytes */
enum { MOST_FULL_WINDOW_CELLS = 16384 };
enum { LEAST_SAVING = 16 }; /* fewer tokens are not worth a sequence, or the end of a batch */

static int least(int a, int b) {
    return a < b ? a : b;
}

void feeder_open(struct feeder *feeder, const struct model *model) {
    const int sequences = model->graph_varies ? 1 : model->is_recurrent ? MOST_RECURRENT_SEQUENCES : MOST_SEQUENCES;
    feeder->context = model->options->context ? model->options->context : DEFAULT_CONTEXT;
    struct ls_llama_context_params params = session_params(model);
    params.n_ctx = (uint32_t)model_context(model, feeder->context > sequences ? feeder->context : sequences);
    params.n_seq_max = (uint32_t)sequences;
    params.kv_unified = true;
    /* Sharing changes no bit on Lockstep's devices alone. And llama.cpp never reuses a window's cell that two
     * sequences hold, so it takes a cell for every token, which is too much memory in a long context. */
    const bool fits =
        !model->window || params.n_ctx <= MOST_FULL_WINDOW_CELLS || params.n_ctx <= (int64_t)model->window * sequences;
    const bool shares = model->devices->numerics_version && fits && !model->defers_copies;
    feeder->most_prefixes = shares ? least(sequences / 2, MOST_PREFIXES) : 0;
    params.swa_full = feeder->most_prefixes > 0;
    feeder->free_sequences = (1U << sequences) - 1;
    feeder->sequence = -1;
    pipeline_open(&feeder->pipeline, model, params);
}

/* The last token is never decoded, since nothing follows it. */
static int end_of(const struct passage *passage) {
    return passage->count > 0 ? passage->count - 1 : 0;
}

/* A token's score comes from decoding the token before it, unless the last passage has that score too. */
static int shared_between(const struct passage *last, const struct passage *passage) {
    int common = 0;
    while (common < least(last->count, passage->count) && last->tokens[common] == passage->tokens[common]) {
        common++;
    }
    const struct scoring *theirs = &last->task->scoring, *ours = &passage->task->scoring;
    const bool has_scores = last->first <= passage->first && theirs->temperature == ours->temperature &&
                            theirs->top_count == ours->top_count && theirs->wants_entropy == ours->wants_entropy;
    return least(has_scores && common > passage->first ? common - 1 : least(common, passage->first - 1), end_of(last));
}

void feeder_add(struct feeder *feeder, struct passage *last, struct passage *passage) {
    passage->shared = last && feeder->most_prefixes > 0 ? shared_between(last, passage) : 0;
    feeder->current = feeder->current ? feeder->current : passage;
    feeder->waiting++;
    feeder->waiting_tokens += passage->count;
}

static int kept_length(const struct feeder *feeder) {
    return feeder->prefix_count > 0 ? feeder->prefixes[feeder->prefix_count - 1].length : 0;
}

static int take_sequence(struct feeder *feeder) {
    const int sequence = __builtin_ctz(feeder->free_sequences);
    feeder->free_sequences &= ~(1U << sequence);
    return sequence;
}

static void drop_sequence(struct feeder *feeder, int sequence) {
    pipeline_drop(&feeder->pipeline, sequence);
    feeder->free_sequences |= 1U << sequence;
}

static int copy_sequence(struct feeder *feeder, int source) {
    const int sequence = take_sequence(feeder);
    pipeline_copy(&feeder->pipeline, source, sequence);
    return sequence;
}

/* The shortest prefix worth keeping that a waiting passage will start from. What the current one shares counts too: it
 * was not kept if the passage came late, and the next is likely to share it. */
static int next_fork(const struct feeder *feeder) {
    const int shortest = kept_length(feeder) + LEAST_SAVING;
    int fork = feeder->current->shared >= shortest ? feeder->current->shared : 0;
    for (const struct passage *later = feeder->current->next; later && later->shared >= shortest; later = later->next) {
        fork = fork ? least(fork, later->shared) : later->shared;
    }
    return fork;
}

/* Returns false if no sequence is free. */
static bool start_passage(struct feeder *feeder) {
    struct passage *passage = feeder->current;
    while (kept_length(feeder) > passage->shared) {
        drop_sequence(feeder, feeder->prefixes[--feeder->prefix_count].sequence);
    }
    if (!feeder->free_sequences) {
        return false;
    }
    feeder->position = passage->skipped = kept_length(feeder);
    feeder->sequence = feeder->prefix_count > 0
                           ? copy_sequence(feeder, feeder->prefixes[feeder->prefix_count - 1].sequence)
                           : take_sequence(feeder);
    feeder->fork = next_fork(feeder);
    feeder->waiting--;
    feeder->waiting_tokens -= passage->count;
    const size_t scored = passage->count > passage->first ? (size_t)(passage->count - passage->first) : 0;
    passage->scores = allocate(scored, sizeof *passage->scores);
    passage->top = allocate(scored * (size_t)passage->task->scoring.top_count, sizeof *passage->top);
    return true;
}

static void add_token(struct feeder *feeder) {
    const struct passage *passage = feeder->current;
    const struct scoring *scoring = &passage->task->scoring;
    const int position = feeder->position++;
    const int index = position + 1 - passage->first;
    if (index < 0) {
        pipeline_add(&feeder->pipeline, feeder->sequence, position, passage->tokens[position], NULL);
        return;
    }
    struct token_score *score = &passage->scores[index];
    const struct logprob_job job = {.token = passage->tokens[position + 1],
                                    .result = &score->logprob,
                                    .temperature = scoring->temperature,
                                    .is_best = &score->is_best,
                                    .entropy = scoring->wants_entropy ? &score->entropy : NULL,
                                    .top = passage->top + (size_t)index * (size_t)scoring->top_count,
                                    .top_count = scoring->top_count};
    pipeline_add(&feeder->pipeline, feeder->sequence, position, passage->tokens[position], &job);
}

static void keep_prefix(struct feeder *feeder) {
    if (feeder->prefix_count == feeder->most_prefixes) {
        drop_sequence(feeder, feeder->prefixes[--feeder->prefix_count].sequence);
    }
    feeder->prefixes[feeder->prefix_count++] =
        (struct prefix){copy_sequence(feeder, feeder->sequence), feeder->position};
    feeder->fork = next_fork(feeder);
}

/* Returns a bit for the sequence of each passage that ends in the batch. */
static unsigned fill_batch(struct feeder *feeder) {
    const struct session *session = &feeder->pipeline.session;
    const int used_cells = feeder->sequence >= 0 ? feeder->position : kept_length(feeder);
    const int room = least(feeder->context - used_cells, session->model->options->batch);
    unsigned ended = 0;
    while (feeder->current && session->count < room && (feeder->sequence >= 0 || start_passage(feeder))) {
        const int stop = feeder->fork ? feeder->fork : end_of(feeder->current);
        while (feeder->position < stop && session->count < room) {
            add_token(feeder);
        }
        const bool can_copy = feeder->free_sequences && !session->model->is_recurrent;
        if (feeder->position < stop || (feeder->fork && !can_copy)) {
            break;
        }
        if (feeder->fork) {
            keep_prefix(feeder);
        } else {
            ended |= 1U << feeder->sequence;
            feeder->sequence = -1;
            feeder->current = feeder->current->next;
        }
    }
    return ended;
}

void feeder_step(struct feeder *feeder) {
    unsigned ended = fill_batch(feeder);
    pipeline_decode(&feeder->pipeline);
    for (; ended; ended &= ended - 1) {
        drop_sequence(feeder, __builtin_ctz(ended));
    }
    if (feeder->fork && feeder->position == feeder->fork) {
        keep_prefix(feeder);
    }
}

void feeder_complete(const struct passage *last, struct passage *passage) {
    if (passage->skipped >= passage->first) {
        const size_t count = (size_t)passage->skipped + 1 - (size_t)passage->first;
        const size_t offset = (size_t)(passage->first - last->first);
        const size_t top_count = (size_t)passage->task->scoring.top_count;
        memcpy(passage->scores, last->scores + offset, count * sizeof *passage->scores);
        memcpy(passage->top, last->top + offset * top_count, count * top_count * sizeof *passage->top);
    }
}
