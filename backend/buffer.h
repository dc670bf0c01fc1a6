/* Device memory and pinned host memory, as the host's buffer types and buffers. */
#ifndef LS_BACKEND_BUFFER_H
#define LS_BACKEND_BUFFER_H

#include "backend/driver.h"

void ls_init_buffer_types(struct ls_device *device);

/* A row of the vtable of a device on the CPU: a buffer over the host's own memory, which is how weights stay mapped. */
struct gg_buffer *ls_borrow_memory(struct gg_device *handle, void *data, size_t size, size_t largest_tensor);

/* The device whose memory holds the tensor, or NULL if it is not one of ours. */
struct ls_device *ls_device_holding(const struct gg_tensor *tensor);

/* Rows of a tensor, from or to host memory. */
struct ls_transfer ls_upload(struct gg_tensor *tensor, const void *data, size_t offset, size_t size, size_t rows,
                             size_t tensor_pitch, size_t data_pitch);
struct ls_transfer ls_download(const struct gg_tensor *tensor, void *data, size_t offset, size_t size, size_t rows,
                               size_t tensor_pitch, size_t data_pitch);

/* All of one tensor to another of the same layout. */
struct ls_transfer ls_tensor_to_tensor(const struct gg_tensor *src, struct gg_tensor *dst);

/* The host's copy functions return no status. So a failed one is logged and fails every later graph on the
 * device. Returns whether `code` is 0. */
bool ls_succeeded(struct ls_device *device, int code, const char *action, const char *name);

/* Fills the target of a failed download with NaN, so that the host cannot take stale bytes for results. */
void ls_spoil(const struct ls_transfer *download);

#endif
