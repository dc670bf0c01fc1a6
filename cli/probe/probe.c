#include "cli/probe/probe.h"

#include "cli/common/util.h"
#include "cli/probe/report.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    SHORT_DRAW = 8,
    LONG_DRAW = 1056,
    /* The schedules take the start of the long draw: enough to cross a multiple of 256 cells at any depth,
     * which is where the host lengthens the cache that attention sees. */
    SCHEDULE_DRAW = 272,
    QUICK_DRAW = 50, /* just above the largest block and ubatch */
};
_Static_assert((int)LONG_DRAW <= SESSION_ROOM, "the long draw must fit the cache");
_Static_assert((int)SCHEDULE_DRAW <= MAX_BATCH, "one prefill must fit a batch");
_Static_assert(SCHEDULE_DRAW + (SCHEDULE_DRAW / 3 + 1) * 2 * (SEQUENCES - 1) <= SESSION_ROOM,
               "a shared cache must hold two tokens of each neighbour for every block of three");

struct draw probe_draw(const struct options *options, int stream) {
    const int last = options->quick ? QUICK_DRAW : LONG_DRAW;
    return (struct draw){stream, stream < DRAW_COUNT - 1 ? SHORT_DRAW : last};
}

static void add_row(struct report *report, struct comparison comparison) {
    report->rows[report->row_count++] = comparison;
    report_row(report, &comparison);
}

static void compare_all(struct session *session, struct report *report) {
    const bool quick = report->options->quick;
    SHA256_CTX hash;
    SHA256_Init(&hash);
    for (int stream = 0; stream < DRAW_COUNT; stream++) {
        const bool last = stream == DRAW_COUNT - 1;
        char name[16];
        snprintf(name, sizeof name, "draw-%d", stream + 1);
        const struct chain chain = chain_decode(session, probe_draw(report->options, stream));
        chain_hash(&chain, &hash);
        add_row(report, chain_compare(&chain, session, name, &schedule_drafts, chain.draw.length));
        for (int i = 0; last && i < SCHEDULE_COUNT; i++) {
            add_row(report, chain_compare(&chain, session, schedules[i].name, &schedules[i],
                                          quick ? QUICK_DRAW : SCHEDULE_DRAW));
        }
        free(chain.logits);
    }
    report->hash = digest_finish(&hash);
}

/* The chain has the medium's tokens one at a time too, if the model allows that. */
static void compare_behind_medium(struct session *session, struct report *report, struct probed_medium *probed) {
    const struct medium *medium = session->medium;
    for (int i = 0; i < probed->encoding_count; i++) {
        add_row(report, probed->encodings[i]);
    }
    const struct chain chain = chain_decode(session, (struct draw){0, QUICK_DRAW});
    for (int i = 0; i < SCHEDULE_COUNT; i++) {
        add_row(report, chain_compare(&chain, session, schedules[i].name, &schedules[i], QUICK_DRAW));
    }
    SHA256_CTX hash;
    SHA256_Init(&hash);
    SHA256_Update(&hash, medium->embeddings, (size_t)medium->rows * medium->width * sizeof(float));
    chain_hash(&chain, &hash);
    probed->hash = digest_finish(&hash);
    free(chain.logits);
}

/* Traces the first row that differs, unless an earlier session has. */
static void finish_session(struct session *session, struct report *report) {
    for (int i = 0; i < report->row_count && !report->divergence.comparison; i++) {
        if (report->rows[i].differing > 0) {
            report->divergence = trace_divergence(session, &report->rows[i]);
        }
    }
    session_close(session);
}

int probe_model(const struct options *options, const struct devices *devices) {
    host_require_models();
    const struct model model = model_load(options, devices);
    struct session session = {.model = &model, .depth = options->depth, .least_cells = model_context(&model, 0)};
    struct report report = {.options = options, .devices = devices};
    if (!devices->is_cpu) {
        placement_check(&model, &report.placement);
    }
    if (options->mmproj) {
        media_encode(&model, &report.placement, &report.media);
    }
    report_begin(&report);
    compare_all(&session, &report);
    finish_session(&session, &report);
    for (int i = 0; i < report.media.count; i++) {
        session.medium = &report.media.list[i].medium;
        session.least_cells = model_context(&model, options->depth + session.medium->tokens + SESSION_ROOM);
        compare_behind_medium(&session, &report, &report.media.list[i]);
        finish_session(&session, &report);
    }
    report_end(&report);
    media_free(&report.media);
    ls_llama.llama_model_free(model.handle);
    return report.divergence.comparison ? STATUS_DIFFERENT : STATUS_EQUAL;
}
