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

static void compare(struct probed_medium *probed, const char *how, const struct medium *other) {
    const struct medium *first = &probed->medium;
    struct comparison *result = &probed->encodings[probed->encoding_count++];
    *result = comparison_named(first->name, how);
    for (int row = 0; row < first->rows; row++) {
        const size_t start = (size_t)row * first->width;
        comparison_add(result, row, first->embeddings + start, other->embeddings + start, first->width);
    }
}

/* Another client's medium leaves other values in memory, and perhaps another plan. A newer server also encodes a
 * prompt's images together, but for those that it has cached. */
static void encode_among_others(const struct encoder *encoder, enum medium_kind kind, struct probed_medium *probed) {
    const struct medium other = encoded(encoder, kind, MEDIUM_OTHER);
    const struct medium twin = medium_draw(encoder, kind, MEDIUM_TWIN);
    const struct medium again = encoded(encoder, kind, MEDIUM_SMALL);
    struct medium batched = medium_draw(encoder, kind, MEDIUM_SMALL);
    compare(probed, "encoder-again", &again);
    if (medium_encode_behind(&batched, &twin)) {
        compare(probed, "encoder-batched", &batched);
    }
    medium_free(&batched);
    medium_free(&again);
    medium_free(&twin);
    medium_free(&other);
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
        encode_among_others(&media->encoder, kind, probed);
        compare(probed, "encoder-unfused", &unfused[kind]);
        medium_free(&unfused[kind]);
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
