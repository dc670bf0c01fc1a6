/* A rollout starts when a sequence is free and the cache has room for all that it may generate, so none is ever evicted.
 * Neighbours with one prompt form a group. One further sequence computes that prompt but for its last token, and each
 * of the group starts as a copy of it. The copy is whole, which a recurrent state needs. */
#include "cli/worker/generator.h"

#include "cli/common/util.h"
#include "cli/logits/logprob.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A recurrent state for each sequence can take hundreds of megabytes. */
enum { DEFAULT_PARALLEL = 64, DEFAULT_RECURRENT_PARALLEL = 4, MOST_THREADS = 16 };

struct slot {
    struct rollout *rollout; /* NULL if the slot is free */
    int group;               /* the index of its first rollout */
    int fed;                 /* tokens in the cache, without drafts */
    int row;                 /* of the rollout's last token in this batch, or -1 */
    int drafts;              /* in the rows behind that */
    int drawn;               /* tokens that those rows gave */
};

struct run {
    struct session *session;
    struct rollout *rollouts;
    int count;
    int next; /* the first rollout that has not started */
    int free_cells;
    int slot_count;
    struct slot slots[MAX_PARALLEL];
    struct slot prompt; /* the further sequence, whose number is slot_count */
    const float *logits[MAX_BATCH];
    int32_t draws[MAX_BATCH];
    atomic_int next_to_draw;
};

static int slot_count_for(const struct model *model) {
    if (model->graph_varies) {
        return 1;
    }
    const int usual = model->is_recurrent ? DEFAULT_RECURRENT_PARALLEL : DEFAULT_PARALLEL;
    return model->options->parallel ? model->options->parallel : usual;
}

static void drop_from(struct run *run, int sequence, int position) {
    if (!session_truncate(run->session, sequence, position)) {
        fail("llama.cpp cannot drop tokens from its cache");
    }
}

static bool shares_prompts(const struct model *model) {
    return !model->graph_varies && !model->defers_copies;
}

static bool shares_with_next(const struct run *run, int index) {
    const struct rollout *rollout = &run->rollouts[index];
    return index + 1 < run->count && shares_prompts(run->session->model) &&
           rollout[0].prompt_count == rollout[1].prompt_count &&
           memcmp(rollout[0].all.ids, rollout[1].all.ids, (size_t)rollout->prompt_count * sizeof(int32_t)) == 0;
}

/* A group is charged once for these cells, and each rollout for its `most_tokens`. */
static int shared_cells(const struct rollout *rollout) {
    return rollout->prompt_count - 1;
}

/* Returns false if the next rollout has to wait. */
static bool start_next(struct run *run, int sequence) {
    struct rollout *rollout = &run->rollouts[run->next];
    struct slot *prompt = &run->prompt;
    if (rollout->most_tokens + (prompt->rollout ? 0 : shared_cells(rollout)) > run->free_cells) {
        return false;
    }
    struct slot slot = {.rollout = rollout, .group = run->next};
    const bool shares = shares_with_next(run, run->next);
    if (!prompt->rollout) {
        run->free_cells -= shared_cells(rollout);
        *prompt = shares ? slot : (struct slot){0};
    }
    if (prompt->rollout) {
        if (prompt->fed < shared_cells(rollout)) {
            return false;
        }
        ls_llama.llama_memory_seq_cp(run->session->memory, run->slot_count, sequence, -1, -1);
        slot.group = prompt->group;
        slot.fed = prompt->fed;
        if (!shares) {
            drop_from(run, run->slot_count, 0);
            *prompt = (struct slot){0};
        }
    }
    run->slots[sequence] = slot;
    run->free_cells -= rollout->most_tokens;
    run->next++;
    return true;
}

static void retire(struct run *run, int sequence) {
    const struct slot done = run->slots[sequence];
    run->slots[sequence] = (struct slot){0};
    drop_from(run, sequence, 0);
    bool group_goes_on = run->prompt.rollout && run->prompt.group == done.group;
    for (int i = 0; i < run->slot_count; i++) {
        group_goes_on |= run->slots[i].rollout && run->slots[i].group == done.group;
    }
    run->free_cells += done.rollout->most_tokens + (group_goes_on ? 0 : shared_cells(done.rollout));
}

static int room_in_batch(const struct run *run) {
    return run->session->model->options->batch - run->session->count;
}

/* Adds the slot's tokens before `end`, as far as they fit. */
static void feed(struct run *run, struct slot *slot, int sequence, int end) {
    for (; slot->fed < end && room_in_batch(run) > 0; slot->fed++) {
        session_add(run->session, sequence, slot->fed, slot->rollout->all.ids[slot->fed], false);
    }
}

static void add_rollout(struct run *run, int sequence) {
    struct session *session = run->session;
    struct slot *slot = &run->slots[sequence];
    const struct tokens *all = &slot->rollout->all;
    feed(run, slot, sequence, all->count - 1);
    if (room_in_batch(run) == 0) {
        return;
    }
    slot->row = session_add(session, sequence, slot->fed, all->ids[slot->fed], true);
    slot->fed++;
    /* A recurrent state cannot be taken back after a wrong draft. */
    const bool may_draft = !session->model->is_recurrent && !session->model->graph_varies;
    const struct tokens drafts = rollout_drafts(slot->rollout, may_draft ? room_in_batch(run) : 0);
    for (slot->drafts = 0; slot->drafts < drafts.count; slot->drafts++) {
        session_add(session, sequence, slot->fed + slot->drafts, drafts.ids[slot->drafts], true);
    }
}

static void fill_batch(struct run *run) {
    for (int i = 0; i < run->slot_count && run->next < run->count; i++) {
        if (!run->slots[i].rollout && !start_next(run, i)) {
            break;
        }
    }
    for (int i = 0; i < run->slot_count; i++) {
        run->slots[i].row = -1;
        if (run->slots[i].rollout) {
            add_rollout(run, i);
        }
    }
    if (run->prompt.rollout) {
        feed(run, &run->prompt, run->slot_count, shared_cells(run->prompt.rollout));
    }
}

/* A token is drawn as if there were no drafts. A draft that equals it only makes the next row's logits the right ones. */
static void *draw_tokens(void *data) {
    struct run *run = data;
    for (int i = run->next_to_draw++; i < run->slot_count; i = run->next_to_draw++) {
        struct slot *slot = &run->slots[i];
        const struct rollout *rollout = slot->rollout;
        slot->drawn = 0;
        for (bool more = slot->row >= 0; more;) {
            const int row = slot->row + slot->drawn;
            const int step = rollout->all.count - rollout->prompt_count + slot->drawn++;
            run->draws[row] = sampler_draw(&rollout->sampling, step, run->logits[row], run->session->model->vocabulary);
            more = slot->drawn <= slot->drafts && run->draws[row] == run->session->tokens[row + 1];
        }
    }
    return NULL;
}

/* A draw passes over the whole vocabulary, so on one core a batch's draws would take longer than a GPU's step. */
static void draw_in_parallel(struct run *run, int rows) {
    int drawing = 0;
    for (int row = 0; row < rows; row++) {
        run->logits[row] = run->session->wants_logits[row] ? session_logits(run->session, row) : NULL;
        drawing += run->logits[row] != NULL;
    }
    run->next_to_draw = 0;
    pthread_t threads[MOST_THREADS];
    const int wanted = (drawing < core_count() ? drawing : core_count()) - 1;
    int started = 0;
    while (started < wanted && started < MOST_THREADS &&
           pthread_create(&threads[started], NULL, draw_tokens, run) == 0) {
        started++;
    }
    draw_tokens(run);
    while (started > 0) {
        pthread_join(threads[--started], NULL);
    }
}

/* Returns the number of jobs that it has added. */
static int take_draws(struct run *run, int sequence, struct logprob_job *jobs) {
    struct slot *slot = &run->slots[sequence];
    struct rollout *rollout = slot->rollout;
    int taken = 0;
    for (; taken < slot->drawn && !rollout->finish; taken++) {
        const int row = slot->row + taken;
        const int step = rollout->all.count - rollout->prompt_count;
        if (run->draws[row] < 0) {
            fail("the logits for generated token %d hold NaN or infinity: the model, the adapter or the device is "
                 "broken",
                 step + 1);
        }
        jobs[taken] = (struct logprob_job){.logits = run->logits[row],
                                           .token = run->draws[row],
                                           .temperature = rollout->sampling.temperature,
                                           .result = &rollout->logprobs[step]};
        rollout_append(rollout, run->session->model, run->draws[row]);
    }
    const int accepted = taken - 1;
    rollout->drafted += slot->drafts;
    rollout->accepted += accepted;
    slot->fed += accepted;
    if (rollout->finish) {
        retire(run, sequence);
    } else if (accepted < slot->drafts) {
        drop_from(run, sequence, slot->fed);
    }
    return taken;
}

static void step(struct run *run) {
    const int rows = run->session->count;
    session_decode(run->session);
    draw_in_parallel(run, rows);
    struct logprob_job jobs[MAX_BATCH];
    int count = 0;
    for (int i = 0; i < run->slot_count; i++) {
        count += run->slots[i].row >= 0 ? take_draws(run, i, jobs + count) : 0;
    }
    logprob_compute(jobs, count, run->session->model->vocabulary, core_count());
}

/* A caller that was killed must not leave the GPU busy. */
static void require_reader(void) {
    if (poll(&(struct pollfd){.fd = STDOUT_FILENO}, 1, 0) > 0) {
        fail("the caller has gone");
    }
}

static void open_cache(struct generator *generator, int sequences) {
    const struct model *model = generator->session.model;
    struct ls_llama_context_params params = session_params(model);
    /* The scorer has the same length, by which LongRoPE chooses its factors. */
    params.n_ctx = (uint32_t)model_context(model, generator->context > sequences ? generator->context : sequences);
    params.n_seq_max = (uint32_t)sequences;
    params.kv_unified = true;
    params.swa_full = shares_prompts(model); /* llama.cpp never reuses a window's cells while sequences share them */
    session_open(&generator->session, &params);
}

int64_t generator_run(struct generator *generator, struct rollout *rollouts, int count, const char *adapter,
                      float scale) {
    struct session *session = &generator->session;
    struct run run = {.session = session,
                      .rollouts = rollouts,
                      .count = count,
                      .free_cells = generator->context,
                      .slot_count = slot_count_for(session->model)};
    if (!session->memory) {
        open_cache(generator, run.slot_count + shares_prompts(session->model));
    }
    char *problem = adapters_apply(&generator->adapters, session, adapter, scale);
    if (problem) {
        fail("%s", problem);
    }
    /* A run that failed may have left a batch and sequences behind. */
    session->count = 0;
    ls_llama.llama_memory_clear(session->memory, false);
    int64_t computed = 0;
    for (fill_batch(&run); session->count > 0; fill_batch(&run)) {
        require_reader();
        computed += session->count;
        step(&run);
    }
    return computed;
}

void generator_close(struct generator *generator) {
    session_close(&generator->session);
    adapters_free(&generator->adapters);
}
