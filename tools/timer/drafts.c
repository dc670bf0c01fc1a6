#include "tools/timer/drafts.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"

#include <math.h>
#include <stdio.h>

enum { LANES = 32, WARM_UP_STEPS = 4 };

struct choice {
    int32_t token;
    float logit;
};

struct script {
    int tokens, drafts;
    double acceptance;
    struct choice plain[MOST_TOKENS + MOST_DRAFTS + 1]; /* the first follows the prompt, and is given */
};

struct tally {
    int steps, changed_tokens, changed_logits;
};

/* Counting a run's better logits vectorizes. A plain search would take a tenth of a large model's step. */
static struct choice choose(const struct session *session, int row) {
    const float *logits = session_logits(session, row);
    const int count = session->model->vocabulary;
    struct choice best = {0, logits[0]};
    for (int start = 0; start < count; start += LANES) {
        int better = start + LANES > count;
        for (int i = 0; i < LANES && start + LANES <= count; i++) {
            better += logits[start + i] > best.logit;
        }
        for (int i = start; better && i < start + LANES && i < count; i++) {
            best = logits[i] > best.logit ? (struct choice){i, logits[i]} : best;
        }
    }
    return best;
}

/* Warms a graph of that width up, and leaves the prefix and the first token in the context. */
static void begin(struct track *track, int width) {
    track_restart(track);
    for (int step = 0; step < WARM_UP_STEPS; step++) {
        track_step(track, width, width);
    }
    track_restart(track);
    struct session *session = &track->session;
    session_add(session, session->sequence, session->depth, session_token(session, 1, 0), true);
    session_decode(session);
    session_logits(session, 0);
}

static void decode_plainly(struct session *session, struct script *script) {
    for (int i = 0; i < script->tokens; i++) {
        session_add(session, session->sequence, session->depth + 1 + i, script->plain[i].token, true);
        session_decode(session);
        script->plain[i + 1] = choose(session, 0);
    }
}

/* Multiples of the golden ratio fill the unit interval evenly, so a short run has the rate of a long one. */
static int right_drafts(const struct script *script, int step) {
    const double draw = fmod((step + 0.5) * 0.6180339887498949, 1);
    int count = 0;
    while (count < script->drafts && draw < pow(script->acceptance, count + 1)) {
        count++;
    }
    return count;
}

static struct tally decode_with_drafts(struct session *session, const struct script *script) {
    struct tally tally = {0};
    for (int done = 0; done < script->tokens; tally.steps++) {
        const int right = right_drafts(script, tally.steps);
        int32_t block[MOST_DRAFTS + 1];
        for (int row = 0; row <= script->drafts; row++) {
            block[row] = (script->plain[done + row].token + (row > right)) % session->model->vocabulary;
            session_add(session, session->sequence, session->depth + 1 + done + row, block[row], true);
        }
        session_decode(session);
        for (int row = 0; row <= script->drafts && done < script->tokens; row++) {
            const struct choice got = choose(session, row);
            const struct choice wanted = script->plain[++done];
            tally.changed_tokens += got.token != wanted.token;
            tally.changed_logits += got.logit != wanted.logit;
            /* A backend that chose otherwise is put back on the script, or no later draft would be right. */
            if (row < script->drafts && block[row + 1] != wanted.token) {
                break;
            }
        }
        if (!session_truncate(session, session->sequence, session->depth + 1 + done)) {
            fail("llama.cpp cannot take drafts back from the cache of %s", session->model->options->model);
        }
    }
    return tally;
}

void drafts_time(struct track *track, int tokens, int drafts, double acceptance) {
    struct session *session = &track->session;
    struct script script = {.tokens = tokens, .drafts = drafts, .acceptance = acceptance};
    script.plain[0].token = session_token(session, 1, 1);
    begin(track, 1);
    double start = seconds_now();
    decode_plainly(session, &script);
    const double undrafted = tokens / (seconds_now() - start);
    begin(track, drafts + 1);
    start = seconds_now();
    const struct tally tally = decode_with_drafts(session, &script);
    printf("{\"undrafted\": %g, \"drafted\": %g, \"tokens_per_step\": %g, \"changed_tokens\": %d, "
           "\"changed_logits\": %d}\n",
           undrafted, tokens / (seconds_now() - start), (double)tokens / tally.steps, tally.changed_tokens,
           tally.changed_logits);
}
