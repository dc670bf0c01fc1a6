#include "cli/host/encoder.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "compat/llama/mtmd.h"

#include <stdlib.h>
#include <string.h>

static const struct {
    uint32_t width, height, seconds;
} sizes[] = {[MEDIUM_SMALL] = {352, 256, 2},
             [MEDIUM_TWIN] = {352, 256, 2},
             [MEDIUM_OTHER] = {192, 288, 3},
             [MEDIUM_LARGE] = {1024, 768, 20}};

struct encoder encoder_load(const struct model *model, ls_llama_observer observer, void *observer_data) {
    const struct options *options = model->options;
    host_require_encoders();
    const struct ls_mtmd_settings settings = {
        .device = options->mmproj_device ? device_named(options->mmproj_device) : model->devices->list[0],
        .flash_attn_type = options->flash_attention ? LS_LLAMA_FLASH_ON : LS_LLAMA_FLASH_OFF,
        .threads = core_count(),
        .observer = observer,
        .observer_data = observer_data};
    progress("loading the encoder", 0, 1);
    host_forget_errors();
    const struct encoder encoder = {ls_mtmd_load(options->mmproj, model->handle, &settings), model, settings.device};
    if (!encoder.handle) {
        fail("cannot load the encoder %s: %s", options->mmproj, host_errors());
    }
    if (!encoder_takes(&encoder, MEDIUM_IMAGE) && !encoder_takes(&encoder, MEDIUM_SOUND)) {
        fail("%s encodes neither images nor sound", options->mmproj);
    }
    return encoder;
}

bool encoder_takes(const struct encoder *encoder, enum medium_kind kind) {
    return (kind == MEDIUM_IMAGE ? ls_mtmd.mtmd_support_vision : ls_mtmd.mtmd_support_audio)(encoder->handle);
}

void encoder_free(const struct encoder *encoder) {
    ls_mtmd.mtmd_free(encoder->handle);
}

static unsigned char noise(const struct encoder *encoder, enum medium_size size, size_t index) {
    return (unsigned char)model_random(encoder->model, STREAM_MEDIA - (int)size, (int)index);
}

static void *draw_image(const struct encoder *encoder, enum medium_size size) {
    const size_t count = (size_t)3 * sizes[size].width * sizes[size].height;
    unsigned char *colours = allocate(count, 1);
    for (size_t i = 0; i < count; i++) {
        colours[i] = noise(encoder, size, i);
    }
    void *bitmap = ls_mtmd.mtmd_bitmap_init(sizes[size].width, sizes[size].height, colours);
    free(colours);
    return bitmap;
}

static void *draw_sound(const struct encoder *encoder, enum medium_size size) {
    const size_t count = (size_t)sizes[size].seconds * ls_mtmd.mtmd_get_audio_sample_rate(encoder->handle);
    float *samples = allocate(count, sizeof(float));
    for (size_t i = 0; i < count; i++) {
        samples[i] = (float)(noise(encoder, size, i) - 128) / 256;
    }
    void *bitmap = ls_mtmd.mtmd_bitmap_init_from_audio(count, samples);
    free(samples);
    return bitmap;
}

/* Returns NULL behind the last. */
static const void *chunk_of(const struct medium *medium, size_t index) {
    const bool exists = index < ls_mtmd.mtmd_input_chunks_size(medium->chunks);
    return exists ? ls_mtmd.mtmd_input_chunks_get(medium->chunks, index) : NULL;
}

static int rows_of(const void *chunk) {
    const bool is_text = ls_mtmd.mtmd_input_chunk_get_type(chunk) == LS_MTMD_TEXT_CHUNK;
    return is_text ? 0 : (int)ls_mtmd.mtmd_input_chunk_get_n_tokens(chunk);
}

static bool needs_one_batch(const struct medium *medium, const void *chunk) {
    return rows_of(chunk) > 0 && ls_mtmd.mtmd_decode_use_non_causal(medium->encoder->handle, chunk);
}

struct medium medium_draw(const struct encoder *encoder, enum medium_kind kind, enum medium_size size) {
    struct medium medium = {.name = kind == MEDIUM_IMAGE ? "image" : "sound",
                            .encoder = encoder,
                            .chunks = ls_mtmd.mtmd_input_chunks_init(),
                            .width = (size_t)ls_mtmd.llama_model_n_embd_inp(encoder->model->handle)};
    void *bitmap = kind == MEDIUM_IMAGE ? draw_image(encoder, size) : draw_sound(encoder, size);
    host_forget_errors();
    const int status = ls_mtmd_tokenize(encoder->handle, medium.chunks, bitmap);
    ls_mtmd.mtmd_bitmap_free(bitmap);
    const void *chunk;
    for (size_t i = 0; status == 0 && (chunk = chunk_of(&medium, i)); i++) {
        medium.tokens += (int)ls_mtmd.mtmd_input_chunk_get_n_tokens(chunk);
        medium.positions += ls_mtmd.mtmd_input_chunk_get_n_pos(chunk);
        medium.rows += rows_of(chunk);
        if (needs_one_batch(&medium, chunk) && rows_of(chunk) > medium.least_batch) {
            medium.least_batch = rows_of(chunk);
        }
    }
    if (medium.rows == 0) {
        fail("the encoder %s does not take the %s: %s", encoder->model->options->mmproj, medium.name, host_errors());
    }
    medium.embeddings = allocate((size_t)medium.rows * medium.width, sizeof(float));
    return medium;
}

void medium_encode(struct medium *medium) {
    void *handle = medium->encoder->handle;
    float *next = medium->embeddings;
    const void *chunk;
    for (size_t i = 0; (chunk = chunk_of(medium, i)); i++) {
        const size_t count = (size_t)rows_of(chunk) * medium->width;
        if (count == 0) {
            continue;
        }
        host_forget_errors();
        if (ls_mtmd.mtmd_encode_chunk(handle, chunk) != 0) {
            fail("cannot encode the %s: %s", medium->name, host_errors());
        }
        memcpy(next, ls_mtmd.mtmd_get_output_embd(handle), count * sizeof(float));
        next += count;
    }
}

static bool encode_pair(const struct medium *medium, const void *first, const void *second, float *embeddings) {
    void *batch = ls_mtmd.mtmd_batch_init(medium->encoder->handle);
    const bool fits =
        ls_mtmd.mtmd_batch_add_chunk(batch, first) == 0 && ls_mtmd.mtmd_batch_add_chunk(batch, second) == 0;
    if (fits) {
        host_forget_errors();
        if (ls_mtmd.mtmd_batch_encode(batch) != 0) {
            fail("cannot encode the %s in a batch: %s", medium->name, host_errors());
        }
        memcpy(embeddings, ls_mtmd.mtmd_batch_get_output_embd(batch, second),
               (size_t)rows_of(second) * medium->width * sizeof(float));
    }
    ls_mtmd.mtmd_batch_free(batch);
    return fits;
}

bool medium_encode_behind(struct medium *medium, const struct medium *twin) {
    float *next = medium->embeddings;
    bool batches = ls_mtmd.has_batches;
    const void *chunk;
    for (size_t i = 0; batches && (chunk = chunk_of(medium, i)); i++) {
        batches = rows_of(chunk) == 0 || encode_pair(medium, chunk_of(twin, i), chunk, next);
        next += (size_t)rows_of(chunk) * medium->width;
    }
    return batches;
}

static void decode_text(const void *chunk, struct session *session, int position) {
    size_t count = 0;
    const int32_t *tokens = ls_mtmd.mtmd_input_chunk_get_tokens_text(chunk, &count);
    for (int i = 0; i < (int)count; i++) {
        session_add(session, session->sequence, position + i, tokens[i], false);
        if (i + 1 == (int)count || session->count == MAX_BATCH) {
            session_decode(session);
        }
    }
}

void medium_decode(const struct medium *medium, struct session *session, int block) {
    float *next = medium->embeddings;
    int position = session->depth;
    const void *chunk;
    for (size_t i = 0; (chunk = chunk_of(medium, i)); i++) {
        int32_t end = 0;
        host_forget_errors();
        if (rows_of(chunk) == 0) {
            decode_text(chunk, session, position);
        } else if (ls_mtmd.mtmd_helper_decode_image_chunk(
                       medium->encoder->handle, session->context, chunk, next, position, session->sequence,
                       needs_one_batch(medium, chunk) ? MAX_BATCH : block, &end, NULL, NULL) != 0) {
            fail("decoding the %s at position %d failed: %s", medium->name, position, host_errors());
        }
        next += (size_t)rows_of(chunk) * medium->width;
        position += ls_mtmd.mtmd_input_chunk_get_n_pos(chunk);
    }
}

void medium_free(const struct medium *medium) {
    ls_mtmd.mtmd_input_chunks_free(medium->chunks);
    free(medium->embeddings);
}
