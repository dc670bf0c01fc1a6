#include "cli/probe/media.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"

#include <math.h>

static void check_medium(const struct medium *medium) {
    if (medium->least_batch > MAX_BATCH) {
        fail("%d tokens of the %s must share a batch, and the probe's batches hold %d", medium->least_batch,
             medium->name, MAX_BATCH);
    }
    int broken = 0;
    int varied = 0;
    for (size_t i = 0; i < (size_t)medium->rows * medium->width; i++) {
        broken |= !isfinite(medium->embeddings[i]);
        varied |= medium->embeddings[i] != medium->embeddings[0];
    }
    if (broken || !varied) {
        fail("the %s's embeddings %s, so equal bits would prove nothing: the encoder or the device is broken",
             medium->name, broken ? "hold NaN or infinity" : "are all the same value");
    }
}

static struct medium encoded(const struct encoder *encoder, enum medium_kind kind, enum medium_size size) {
    struct medium medium = medium_draw(encoder, kind, size);
    progress("encoding", 0, 1);
    medium_encode(&medium);
    return medium;
}

/* Frees the other encoding. */
static struct comparison compare(const struct medium *first, const char *how, struct medium other) {
    struct comparison result = comparison_named(first->name, how);
    for (int row = 0; row < first->rows; row++) {
        const size_t start = (size_t)row * first->width;
        comparison_add(&result, row, first->embeddings + start, other.embeddings + start, first->width);
    }
    medium_free(&other);
    return result;
}

void media_encode(const struct model *model, struct placement *placement, struct media *media) {
    struct medium unfused[MEDIUM_KINDS];
    placement_check_encoder(model, placement, unfused);
    *media = (struct media){.encoder = encoder_load(model, NULL, NULL)};
    for (int kind = 0; kind < MEDIUM_KINDS; kind++) {
        if (!encoder_takes(&media->encoder, kind)) {
            continue;
        }
        struct probed_medium *probed = &media->list[media->count++];
        probed->medium = encoded(&media->encoder, kind, MEDIUM_SMALL);
        check_medium(&probed->medium);
        /* Another client's medium leaves other values in memory, and perhaps another plan. */
        const struct medium other = encoded(&media->encoder, kind, MEDIUM_OTHER);
        medium_free(&other);
        probed->encodings[0] = compare(&probed->medium, "encoder-again", encoded(&media->encoder, kind, MEDIUM_SMALL));
        probed->encodings[1] = compare(&probed->medium, "encoder-unfused", unfused[kind]);
    }
}

void media_free(const struct media *media) {
    for (int i = 0; i < media->count; i++) {
        medium_free(&media->list[i].medium);
    }
    if (media->encoder.handle) {
        encoder_free(&media->encoder);
    }
}
