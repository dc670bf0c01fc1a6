/* The part of libmtmd, llama.cpp's library for images and sound, that the lockstep command calls. */
#ifndef LS_COMPAT_LLAMA_MTMD_H
#define LS_COMPAT_LLAMA_MTMD_H

#include "compat/llama/abi.h"

enum { LS_MTMD_TEXT_CHUNK = 0 };

/* X(result, name, parameters). Older hosts ignore the chunk of mtmd_decode_use_non_causal, and the last two arguments
 * of mtmd_helper_decode_image_chunk. */
#define LS_MTMD_CALLS(X)                                                                                               \
    X(void, mtmd_helper_log_set, (ls_llama_logger, void *))                                                            \
    X(void, mtmd_free, (void *))                                                                                       \
    X(bool, mtmd_support_vision, (void *))                                                                             \
    X(bool, mtmd_support_audio, (void *))                                                                              \
    X(int, mtmd_get_audio_sample_rate, (void *))                                                                       \
    X(bool, mtmd_decode_use_non_causal, (void *, const void *))                                                        \
    X(void *, mtmd_bitmap_init, (uint32_t, uint32_t, const unsigned char *))                                           \
    X(void *, mtmd_bitmap_init_from_audio, (size_t, const float *))                                                    \
    X(void, mtmd_bitmap_free, (void *))                                                                                \
    X(void *, mtmd_input_chunks_init, (void))                                                                          \
    X(size_t, mtmd_input_chunks_size, (void *))                                                                        \
    X(const void *, mtmd_input_chunks_get, (void *, size_t))                                                           \
    X(void, mtmd_input_chunks_free, (void *))                                                                          \
    X(int, mtmd_input_chunk_get_type, (const void *))                                                                  \
    X(size_t, mtmd_input_chunk_get_n_tokens, (const void *))                                                           \
    X(int32_t, mtmd_input_chunk_get_n_pos, (const void *))                                                             \
    X(const int32_t *, mtmd_input_chunk_get_tokens_text, (const void *, size_t *))                                     \
    X(int32_t, mtmd_encode_chunk, (void *, const void *))                                                              \
    X(float *, mtmd_get_output_embd, (void *))                                                                         \
    X(int32_t, mtmd_helper_decode_image_chunk,                                                                         \
      (void *, void *, const void *, float *, int32_t, int32_t, int32_t, int32_t *, void *, void *))                   \
    X(int32_t, llama_model_n_embd_inp, (void *))

/* Only newer hosts encode several media at once. */
#define LS_MTMD_BATCH_CALLS(X)                                                                                         \
    X(void *, mtmd_batch_init, (void *))                                                                               \
    X(void, mtmd_batch_free, (void *))                                                                                 \
    X(int32_t, mtmd_batch_add_chunk, (void *, const void *))                                                           \
    X(int32_t, mtmd_batch_encode, (void *))                                                                            \
    X(float *, mtmd_batch_get_output_embd, (void *, const void *))

struct ls_mtmd {
    LS_MTMD_CALLS(LS_LLAMA_CALL)
    LS_MTMD_BATCH_CALLS(LS_LLAMA_CALL)
    bool has_batches;
};

/* The host's functions, once bound. */
extern struct ls_mtmd ls_mtmd;

/* Binds the library at that path. Returns NULL, or why it cannot be used. */
const char *ls_mtmd_bind(const char *library);

struct ls_mtmd_settings {
    void *device;
    int32_t flash_attn_type;
    int threads;
    ls_llama_observer observer;
    void *observer_data;
};

/* Loads an encoder for a model, or returns NULL. */
void *ls_mtmd_load(const char *path, void *model, const struct ls_mtmd_settings *settings);

/* Fills the chunks for a prompt that is one image or sound. Returns 0, or the host's status. */
int32_t ls_mtmd_tokenize(void *encoder, void *chunks, void *bitmap);

#endif
