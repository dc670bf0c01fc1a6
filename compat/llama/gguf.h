/* A GGUF file's metadata, read by the host's own ggml. No struct of libllama's is involved, so any host serves. */
#ifndef LS_COMPAT_LLAMA_GGUF_H
#define LS_COMPAT_LLAMA_GGUF_H

#include <stdbool.h>
#include <stdint.h>

/* Binds the functions of the ggml library at that path. Returns NULL, or why it cannot be used. */
const char *ls_gguf_bind(const char *library);

/* Reads all but the weights, or returns NULL. The file lives as long as the process. */
void *ls_gguf_open(const char *path);

/* A key's value: "" or 0 if it is absent or of another type. */
const char *ls_gguf_text(void *file, const char *key);
uint32_t ls_gguf_number(void *file, const char *key);

bool ls_gguf_has_key_starting(void *file, const char *prefix);
bool ls_gguf_has_tensor(void *file, const char *name);

#endif
