/* The part of llama.cpp's C interface that the lockstep command calls.
 *
 * Declared here so that the command builds with no llama.cpp present. Fields and functions are listed once,
 * in macros, which yield the declarations, the check at load and the test against the real llama.h. */
#ifndef LS_COMPAT_LLAMA_ABI_H
#define LS_COMPAT_LLAMA_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LS_LLAMA_TESTED_BUILD "9222"

enum {
    LS_LLAMA_LOG_ERROR = 4,
    LS_LLAMA_TENSOR_COMPUTED = 16, /* flag: without it a node lies on a branch of the graph not taken */
    LS_LLAMA_FLASH_OFF = 0,
    LS_LLAMA_FLASH_ON = 1,
    LS_LLAMA_LAST_CACHE_TYPE = 30, /* bf16; asking for the name of a type that the host lacks aborts */
};

/* A graph node, as the evaluation callback sees it. */
struct ls_llama_tensor {
    int32_t type;
    void *buffer;
    int64_t ne[4];
    size_t nb[4];
    int32_t op;
    int32_t op_params[16];
    int32_t flags;
    struct ls_llama_tensor *src[10];
    struct ls_llama_tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
};

/* Called with ask set before a node runs; if that returns true, called again once the node is computed. */
typedef bool (*ls_llama_observer)(struct ls_llama_tensor *node, bool ask, void *user);
typedef void (*ls_llama_logger)(int level, const char *text, void *user);
typedef bool (*ls_llama_progress)(float fraction, void *user);

struct ls_llama_batch {
    int32_t n_tokens;
    int32_t *token;
    float *embd;
    int32_t *pos;
    int32_t *n_seq_id;
    int32_t **seq_id;
    int8_t *logits;
};

/* Tensors whose names match the regular expression go to that buffer type. A list ends in a NULL pattern. */
struct ls_llama_override {
    const char *pattern;
    void *buft;
};

/* A bit for each known layout: those of builds 8646 and 9222, and of llama-cpp-python 0.3.36 and 0.3.38, whose ggml
 * is 1.0. */
enum {
    LS_LLAMA_ANY = 15,
    LS_LLAMA_UNTIL_9222 = 3,
    LS_LLAMA_SINCE_9222 = 14,
    LS_LLAMA_AFTER_9222 = 12,
    LS_LLAMA_BEFORE_1_0 = 7,
    LS_LLAMA_SINCE_1_0 = 8,
    LS_LLAMA_NEWEST = 8,
};

/* X(type, name, the host's default, the layouts that have it). Fields after these keep the host's defaults. */
#define LS_LLAMA_MODEL_FIELDS(X)                                                                                       \
    X(void **, devices, NULL, ANY)                                                                                     \
    X(void *, tensor_buft_overrides, NULL, ANY)                                                                        \
    X(int32_t, n_gpu_layers, -1, ANY)                                                                                  \
    X(int32_t, split_mode, 1, ANY)                                                                                     \
    X(int32_t, load_mode, -1, AFTER_9222)                                                                              \
    X(int32_t, lazy_mode, 1, AFTER_9222)                                                                               \
    X(int32_t, main_gpu, 0, ANY)                                                                                       \
    X(void *, tensor_split, NULL, ANY)                                                                                 \
    X(ls_llama_progress, progress_callback, NULL, ANY)                                                                 \
    X(void *, progress_callback_user_data, NULL, ANY)                                                                  \
    X(void *, kv_overrides, NULL, ANY)                                                                                 \
    X(uint8_t, vocab_only, 0, ANY)                                                                                     \
    X(uint8_t, use_mmap, 1, UNTIL_9222)                                                                                \
    X(uint8_t, use_direct_io, 0, UNTIL_9222)                                                                           \
    X(uint8_t, use_mlock, 0, UNTIL_9222)                                                                               \
    X(uint8_t, check_tensors, 0, ANY)                                                                                  \
    X(uint8_t, use_extra_bufts, 1, ANY)                                                                                \
    X(uint8_t, no_host, 0, ANY)                                                                                        \
    X(uint8_t, no_alloc, 0, ANY)

#define LS_LLAMA_CONTEXT_FIELDS(X)                                                                                     \
    X(uint32_t, n_ctx, 512, ANY)                                                                                       \
    X(uint32_t, n_batch, 2048, ANY)                                                                                    \
    X(uint32_t, n_ubatch, 512, ANY)                                                                                    \
    X(uint32_t, n_seq_max, 1, ANY)                                                                                     \
    X(uint32_t, n_rs_seq, 0, SINCE_9222)                                                                               \
    X(uint32_t, n_outputs_max, 0, AFTER_9222)                                                                          \
    X(uint32_t, n_outputs_max_per_seq, 1, AFTER_9222)                                                                  \
    X(int32_t, n_threads, 4, ANY)                                                                                      \
    X(int32_t, n_threads_batch, 4, ANY)                                                                                \
    X(int32_t, ctx_type, 0, SINCE_9222)                                                                                \
    X(int32_t, rope_scaling_type, -1, ANY)                                                                             \
    X(int32_t, pooling_type, -1, ANY)                                                                                  \
    X(int32_t, attention_type, -1, ANY)                                                                                \
    X(int32_t, flash_attn_type, -1, ANY)                                                                               \
    X(float, rope_freq_base, 0, ANY)                                                                                   \
    X(float, rope_freq_scale, 0, ANY)                                                                                  \
    X(float, yarn_ext_factor, -1, ANY)                                                                                 \
    X(float, yarn_attn_factor, -1, ANY)                                                                                \
    X(float, yarn_beta_fast, -1, ANY)                                                                                  \
    X(float, yarn_beta_slow, -1, ANY)                                                                                  \
    X(uint32_t, yarn_orig_ctx, 0, ANY)                                                                                 \
    X(float, defrag_thold, -1, BEFORE_1_0)                                                                             \
    X(ls_llama_observer, cb_eval, NULL, ANY)                                                                           \
    X(void *, cb_eval_user_data, NULL, ANY)                                                                            \
    X(int32_t, type_k, 1, ANY)                                                                                         \
    X(int32_t, type_v, 1, ANY)                                                                                         \
    X(size_t, moe_cache_size, 0, SINCE_1_0)                                                                            \
    X(float, moe_cache_cpu_share, 0, SINCE_1_0)                                                                        \
    X(void *, abort_callback, NULL, ANY)                                                                               \
    X(void *, abort_callback_data, NULL, ANY)                                                                          \
    X(uint8_t, embeddings, 0, ANY)                                                                                     \
    X(uint8_t, offload_kqv, 1, ANY)                                                                                    \
    X(uint8_t, no_perf, 1, ANY)                                                                                        \
    X(uint8_t, op_offload, 1, ANY)                                                                                     \
    X(uint8_t, swa_full, 1, ANY)                                                                                       \
    X(uint8_t, kv_unified, 0, ANY)                                                                                     \
    X(void *, samplers, NULL, ANY)                                                                                     \
    X(size_t, n_samplers, 0, ANY)

/* These hold the fields of every layout. The calls below that take or give them convert to and from the host's,
 * and drop a field that it lacks. In a host with a field added, a call fails and logs an error if it sets a field
 * whose place is in doubt. */
#define LS_LLAMA_FIELD(type, name, preset, layouts) type name;
struct ls_llama_model_params {
    LS_LLAMA_MODEL_FIELDS(LS_LLAMA_FIELD)
};
struct ls_llama_context_params {
    LS_LLAMA_CONTEXT_FIELDS(LS_LLAMA_FIELD)
};

/* X(result, name, parameters). The host's handles are all void pointers here. */
#define LS_LLAMA_DEVICE_CALLS(X)                                                                                       \
    X(void, llama_log_set, (ls_llama_logger, void *))                                                                  \
    X(const char *, ggml_version, (void))                                                                              \
    X(void *, ggml_backend_load, (const char *))                                                                       \
    X(void, ggml_backend_load_all_from_path, (const char *))                                                           \
    X(size_t, ggml_backend_reg_dev_count, (void *))                                                                    \
    X(void *, ggml_backend_reg_dev_get, (void *, size_t))                                                              \
    X(void *, ggml_backend_reg_get_proc_address, (void *, const char *))                                               \
    X(size_t, ggml_backend_dev_count, (void))                                                                          \
    X(void *, ggml_backend_dev_get, (size_t))                                                                          \
    X(void *, ggml_backend_dev_by_name, (const char *))                                                                \
    X(const char *, ggml_backend_dev_name, (void *))                                                                   \
    X(const char *, ggml_backend_dev_description, (void *))                                                            \
    X(void, ggml_backend_dev_memory, (void *, size_t *, size_t *))                                                     \
    X(int, ggml_backend_dev_type, (void *))                                                                            \
    X(void *, ggml_backend_dev_backend_reg, (void *))                                                                  \
    X(void *, ggml_backend_dev_init, (void *, const char *))                                                           \
    X(void, ggml_backend_free, (void *))

#define LS_LLAMA_MODEL_CALLS(X)                                                                                        \
    X(void, llama_backend_init, (void))                                                                                \
    X(struct ls_llama_model_params, llama_model_default_params, (void))                                                \
    X(struct ls_llama_context_params, llama_context_default_params, (void))                                            \
    X(void *, llama_model_load_from_file, (const char *, struct ls_llama_model_params))                                \
    X(void, llama_model_free, (void *))                                                                                \
    X(void *, llama_model_get_vocab, (void *))                                                                         \
    X(int32_t, llama_vocab_n_tokens, (void *))                                                                         \
    X(int32_t, llama_vocab_type, (void *))                                                                             \
    X(bool, llama_vocab_get_add_bos, (void *))                                                                         \
    X(int32_t, llama_vocab_bos, (void *))                                                                              \
    X(int32_t, llama_vocab_eos, (void *))                                                                              \
    X(bool, llama_vocab_is_eog, (void *, int32_t))                                                                     \
    X(int32_t, llama_tokenize, (void *, const char *, int32_t, int32_t *, int32_t, bool, bool))                        \
    X(int32_t, llama_token_to_piece, (void *, int32_t, char *, int32_t, int32_t, bool))                                \
    X(const char *, llama_model_chat_template, (void *, const char *))                                                 \
    X(int32_t, llama_chat_apply_template, (const char *, const void *, size_t, bool, char *, int32_t))                 \
    X(int32_t, llama_model_meta_val_str, (void *, const char *, char *, size_t))                                       \
    X(int32_t, llama_model_n_ctx_train, (void *))                                                                      \
    X(int32_t, llama_model_n_swa, (void *))                                                                            \
    X(bool, llama_model_has_encoder, (void *))                                                                         \
    X(bool, llama_model_is_recurrent, (void *))                                                                        \
    X(bool, llama_model_is_hybrid, (void *))                                                                           \
    X(void *, llama_adapter_lora_init, (void *, const char *))                                                         \
    X(void, llama_adapter_lora_free, (void *))                                                                         \
    X(int32_t, llama_set_adapters_lora, (void *, void **, size_t, float *))                                            \
    X(void *, llama_init_from_model, (void *, struct ls_llama_context_params))                                         \
    X(void, llama_free, (void *))                                                                                      \
    X(int32_t, llama_decode, (void *, struct ls_llama_batch))                                                          \
    X(float *, llama_get_logits_ith, (void *, int32_t))                                                                \
    X(void *, llama_get_memory, (void *))                                                                              \
    X(void, llama_memory_clear, (void *, bool))                                                                        \
    X(bool, llama_memory_seq_rm, (void *, int32_t, int32_t, int32_t))                                                  \
    X(void, llama_memory_seq_cp, (void *, int32_t, int32_t, int32_t, int32_t))                                         \
    X(int32_t, llama_memory_seq_pos_min, (void *, int32_t))                                                            \
    X(size_t, llama_state_seq_get_size, (void *, int32_t))                                                             \
    X(size_t, llama_state_seq_get_data, (void *, uint8_t *, size_t, int32_t))                                          \
    X(size_t, llama_state_seq_set_data, (void *, const uint8_t *, size_t, int32_t))                                    \
    X(const char *, ggml_op_name, (int32_t))                                                                           \
    X(const char *, ggml_op_desc, (const struct ls_llama_tensor *))                                                    \
    X(const char *, ggml_type_name, (int32_t))                                                                         \
    X(size_t, ggml_type_size, (int32_t))                                                                               \
    X(int64_t, ggml_blck_size, (int32_t))                                                                              \
    X(size_t, ggml_nbytes, (const struct ls_llama_tensor *))                                                           \
    X(void, ggml_backend_tensor_get, (const struct ls_llama_tensor *, void *, size_t, size_t))                         \
    X(void *, ggml_backend_cpu_buffer_type, (void))                                                                    \
    X(bool, ggml_backend_buffer_is_host, (void *))                                                                     \
    X(void *, ggml_backend_buffer_get_type, (void *))                                                                  \
    X(void *, ggml_backend_buft_get_device, (void *))

#define LS_LLAMA_CALL(result, name, parameters) result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
struct ls_llama {
    LS_LLAMA_DEVICE_CALLS(LS_LLAMA_CALL)
    LS_LLAMA_MODEL_CALLS(LS_LLAMA_CALL)
};

/* The host's functions, once bound. */
extern struct ls_llama ls_llama;

/* Both return NULL, or why the library cannot be used (valid until the next call).
 * ls_llama_open binds the device calls, which involve no layout and so serve any host that has them.
 * ls_llama_bind_models adds the rest, and tells the host's layouts by its default parameters. */
const char *ls_llama_open(const char *library);
const char *ls_llama_bind_models(void);

/* Stores the address of each named function of a library in its slot. Returns NULL, or which one it lacks. */
struct ls_llama_call {
    const char *name;
    void *slot;
};
const char *ls_llama_bind_calls(void *library, const struct ls_llama_call *calls, size_t count);

/* Whether the bound host's context parameters have a field of that name. */
bool ls_llama_context_has(const char *field);

#endif
