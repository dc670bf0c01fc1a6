/* Loading a backend library and finding its devices, through ggml's public interface. */
#ifndef LS_TESTS_HOST_H
#define LS_TESTS_HOST_H

#include <ggml-backend.h>

/* These four end the program with a message rather than return NULL. */
ggml_backend_reg_t host_load(const char *path);                           /* NULL: the plugin beside this program */
ggml_backend_dev_t host_device(ggml_backend_reg_t reg, const char *name); /* NULL: the first */
ggml_backend_t host_start(ggml_backend_dev_t device);
struct ggml_context *host_context(size_t tensors); /* holds no data; has room for graphs too */

/* Lockstep's reference device and numerics version: NULL and 0 in any other library. */
ggml_backend_dev_t host_reference_device(ggml_backend_reg_t reg);
int host_numerics_version(ggml_backend_reg_t reg);
bool host_is_reference(ggml_backend_dev_t device);

/* Whether the library says that BATCH_INVARIANT is off. */
bool host_may_vary(ggml_backend_reg_t reg);

/* A tensor of bytes over part of a buffer, which reaches memory that belongs to no tensor. */
struct ggml_tensor host_window(ggml_backend_buffer_t buffer, void *address, size_t size);

/* A tensor's bytes on the device. The caller frees them. */
void *download(const struct ggml_tensor *t);

#endif
