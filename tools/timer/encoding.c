#include "tools/timer/encoding.h"

#include "cli/common/progress.h"

#include <stdio.h>

void encoding_open(struct encoding *encoding, const struct model *model) {
    encoding_close(encoding);
    encoding->encoder = encoder_load(model, NULL, NULL);
    const enum medium_kind kind = encoder_takes(&encoding->encoder, MEDIUM_IMAGE) ? MEDIUM_IMAGE : MEDIUM_SOUND;
    encoding->medium = medium_draw(&encoding->encoder, kind, MEDIUM_LARGE);
    medium_encode(&encoding->medium);
}

void encoding_close(struct encoding *encoding) {
    if (encoding->encoder.handle) {
        medium_free(&encoding->medium);
        encoder_free(&encoding->encoder);
    }
    *encoding = (struct encoding){0};
}

void encoding_time(struct encoding *encoding, int warm_up, int repetitions) {
    printf("{\"speeds\": [");
    for (int run = -warm_up; run < repetitions; run++) {
        const double start = seconds_now();
        medium_encode(&encoding->medium);
        const double seconds = seconds_now() - start;
        if (run >= 0) {
            printf("%s%g", run ? ", " : "", encoding->medium.rows / seconds);
        }
    }
    printf("], \"encoded_tokens\": %d}\n", encoding->medium.rows);
}
