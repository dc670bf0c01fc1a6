/* The part of ggml's interface with which the command builds and runs graphs of its own. No struct of libllama's is
 * involved, so any host serves. */
#ifndef LS_COMPAT_LLAMA_GRAPHS_H
#define LS_COMPAT_LLAMA_GRAPHS_H

#include "compat/ggml/abi.h"

struct gg_file_params {
    bool allocates_no_data;
    void **context;
};

/* X(result, name, parameters). Contexts, graphs, backends and buffers are void pointers here. */
#define LS_GRAPH_CALLS(X)                                                                                              \
    X(void *, gguf_init_from_file, (const char *, struct gg_file_params))                                              \
    X(void, gguf_free, (void *))                                                                                       \
    X(void *, ggml_init, (struct gg_context_params))                                                                   \
    X(void, ggml_free, (void *))                                                                                       \
    X(const char *, ggml_type_name, (int))                                                                             \
    X(size_t, ggml_nbytes, (const struct gg_tensor *))                                                                 \
    X(struct gg_tensor *, ggml_get_first_tensor, (void *))                                                             \
    X(struct gg_tensor *, ggml_get_next_tensor, (void *, struct gg_tensor *))                                          \
    X(struct gg_tensor *, ggml_new_tensor_3d, (void *, int, int64_t, int64_t, int64_t))                                \
    X(struct gg_tensor *, ggml_rms_norm, (void *, struct gg_tensor *, float))                                          \
    X(struct gg_tensor *, ggml_mul_mat, (void *, struct gg_tensor *, struct gg_tensor *))                              \
    X(struct gg_tensor *, ggml_mul_mat_id, (void *, struct gg_tensor *, struct gg_tensor *, struct gg_tensor *))       \
    X(struct gg_tensor *, ggml_permute, (void *, struct gg_tensor *, int, int, int, int))                              \
    X(struct gg_tensor *, ggml_flash_attn_ext,                                                                         \
      (void *, struct gg_tensor *, struct gg_tensor *, struct gg_tensor *, struct gg_tensor *, float, float, float))   \
    X(void, ggml_backend_tensor_memset, (struct gg_tensor *, uint8_t, size_t, size_t))                                 \
    X(void *, ggml_new_graph, (void *))                                                                                \
    X(void, ggml_build_forward_expand, (void *, struct gg_tensor *))                                                   \
    X(void *, ggml_backend_dev_buffer_type, (void *))                                                                  \
    X(bool, ggml_backend_dev_supports_op, (void *, const struct gg_tensor *))                                          \
    X(void *, ggml_backend_alloc_ctx_tensors_from_buft, (void *, void *))                                              \
    X(void, ggml_backend_buffer_clear, (void *, uint8_t))                                                              \
    X(void, ggml_backend_buffer_free, (void *))                                                                        \
    X(void, ggml_backend_tensor_set, (struct gg_tensor *, const void *, size_t, size_t))                               \
    X(void, ggml_backend_tensor_get, (const struct gg_tensor *, void *, size_t, size_t))                               \
    X(int, ggml_backend_graph_compute_async, (void *, void *))                                                         \
    X(void, ggml_backend_synchronize, (void *))

#define LS_GRAPH_CALL(result, name, parameters) result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
struct ls_graph_calls {
    LS_GRAPH_CALLS(LS_GRAPH_CALL)
};
extern struct ls_graph_calls ls_graphs;

/* Binds them, and those of gguf.h, in the library at that path. Returns NULL, or why it cannot be used. */
const char *ls_graphs_bind(const char *library);

#endif
