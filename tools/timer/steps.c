#include "tools/timer/steps.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"

#include <dlfcn.h>
#include <stdio.h>
#include <sys/resource.h>

void track_step(struct track *track, int width, int outputs) {
    struct session *session = &track->session;
    for (int sequence = 0; sequence < track->sequences; sequence++) {
        for (int i = 0; i < width; i++) {
            if (session->count == MAX_BATCH) {
                session_decode(session);
            }
            const int32_t token = session_token(session, 0, track->drawn++);
            session_add(session, sequence, track->position + i, token, i >= width - outputs);
        }
    }
    const int rows = session->count;
    session_decode(session);
    for (int row = 0; row < rows; row++) {
        if (session->wants_logits[row]) {
            session_logits(session, row);
        }
    }
    track->position += width;
}

static bool take_back(struct track *track) {
    bool done = !track->session.model->is_recurrent && track->position >= track->session.depth;
    for (int sequence = 0; done && sequence < track->sequences; sequence++) {
        done = session_truncate(&track->session, sequence, track->session.depth);
    }
    return done;
}

static void refill(struct track *track) {
    struct session *session = &track->session;
    struct saved_sequence *prefix = &session->prefix;
    ls_llama.llama_memory_clear(session->memory, false);
    track->position = 0;
    if (prefix->bytes) {
        if (!session_restore(session, prefix)) {
            fail("cannot restore the prefix: %s", host_errors());
        }
    } else if (session->depth > 0) {
        track_step(track, session->depth, 1);
        if (session->model->is_recurrent && track->sequences == 1) {
            *prefix = session_save(session);
        }
    }
}

void track_restart(struct track *track) {
    if (!take_back(track)) {
        refill(track);
    }
    track->position = track->session.depth;
}

/* The start of llama_perf_context_data, and room for whatever follows. */
struct counters {
    double times[4];
    int32_t prompt_tokens, generated_tokens, reused_graphs;
    char more[256];
};

static int reused_graphs(const struct track *track) {
    struct counters (*read)(void *) = (struct counters(*)(void *))dlsym(RTLD_DEFAULT, "llama_perf_context");
    return read ? read(track->session.context).reused_graphs : 0;
}

void steps_time(struct track *track, const struct work *work) {
    const int length = work->width * work->steps;
    /* A recurrent state cannot be taken back, and the step after a new or restored one has a graph of its own.
     * That is as it should be for a prompt. Short steps go on instead, as they do in use. */
    const bool goes_on = track->session.model->is_recurrent && work->steps > 1;
    int reused = 0;
    printf("{\"speeds\": [");
    for (int run = -work->warm_up; run < work->repetitions; run++) {
        if (!goes_on || run == -work->warm_up || track->position + length > track->cells) {
            track_restart(track);
        }
        const int before = reused_graphs(track);
        const double start = seconds_now();
        for (int step = 0; step < work->steps; step++) {
            track_step(track, work->width, work->outputs);
        }
        const double seconds = seconds_now() - start;
        if (run >= 0) {
            printf("%s%g", run ? ", " : "", track->sequences * length / seconds);
            reused += reused_graphs(track) - before;
        }
    }
    const int batches = (track->sequences * work->width + MAX_BATCH - 1) / MAX_BATCH * work->steps;
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf("], \"reused_graphs\": %g, \"host_bytes\": %ld}\n", (double)reused / (batches * work->repetitions),
           usage.ru_maxrss * 1024);
}
