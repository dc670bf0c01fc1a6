#include "cli/probe/chain.h"

#include "cli/common/util.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const float *row_of(const struct chain *chain, int index) {
    return chain->logits + (size_t)index * chain->width;
}

static bool same_bits(const void *a, const void *b, size_t floats) {
    return memcmp(a, b, floats * sizeof(float)) == 0;
}

static void keep_row(void *data, int index, const float *logits) {
    struct chain *chain = data;
    int broken = 0;
    int varied = 0;
    for (size_t i = 0; i < chain->width; i++) {
        broken |= !(logits[i] < INFINITY); /* minus infinity is how some models ban a token */
        varied |= logits[i] != logits[0];
    }
    if (broken || !varied) {
        fail("the logits of token %d in draw %d %s, so equal bits would prove nothing: the model or the device is "
             "broken",
             index, chain->draw.stream + 1, broken ? "hold NaN or infinity" : "are all the same value");
    }
    memcpy(chain->logits + (size_t)index * chain->width, logits, chain->width * sizeof(float));
}

struct chain chain_decode(struct session *session, struct draw draw) {
    struct chain chain = {.draw = draw, .width = (size_t)session->model->vocabulary};
    chain.logits = allocate((size_t)draw.length * chain.width, sizeof(float));
    schedule_play(session, &(struct playback){.label = schedule_chain.name,
                                              .schedule = &schedule_chain,
                                              .draw = draw,
                                              .on_logits = keep_row,
                                              .data = &chain});
    /* Each row against the next, in one comparison. */
    if (same_bits(row_of(&chain, 0), row_of(&chain, 1), (size_t)(draw.length - 1) * chain.width)) {
        fail("every token of draw %d has the same logits, so equal bits would prove nothing: the model or the "
             "device is broken",
             draw.stream + 1);
    }
    return chain;
}

void chain_hash(const struct chain *chain, SHA256_CTX *hash) {
    SHA256_Update(hash, chain->logits, (size_t)chain->draw.length * chain->width * sizeof(float));
}

struct comparison comparison_named(const char *medium, const char *name) {
    struct comparison result = {0};
    snprintf(result.name, sizeof result.name, "%s%s%s", medium ? medium : "", medium ? "-" : "", name);
    return result;
}

void comparison_add(struct comparison *result, int index, const float *expected, const float *actual, size_t width) {
    result->rows++;
    if (same_bits(expected, actual, width)) {
        return;
    }
    if (result->differing++ == 0) {
        result->first_differing = index;
    }
    double largest = result->max_difference;
    for (size_t i = 0; i < width; i++) {
        const double difference = actual[i] == expected[i] ? 0 : fabs((double)actual[i] - expected[i]);
        if (!(difference <= largest)) {
            largest = isnan(difference) ? INFINITY : difference;
        }
    }
    result->max_difference = largest;
}

struct comparing {
    const struct chain *chain;
    struct comparison result;
};

static void compare_row(void *data, int index, const float *logits) {
    struct comparing *comparing = data;
    comparison_add(&comparing->result, index, row_of(comparing->chain, index), logits, comparing->chain->width);
}

struct comparison chain_compare(const struct chain *chain, struct session *session, const char *name,
                                const struct schedule *schedule, int length) {
    struct comparing comparing = {chain, comparison_named(session->medium ? session->medium->name : NULL, name)};
    comparing.result.schedule = schedule;
    comparing.result.draw = (struct draw){chain->draw.stream, length};
    comparing.result.skipped = !schedule_play(session, &(struct playback){.label = comparing.result.name,
                                                                          .schedule = schedule,
                                                                          .draw = comparing.result.draw,
                                                                          .on_logits = compare_row,
                                                                          .data = &comparing});
    return comparing.result;
}
