/* The element types of the host's tensors. */
#ifndef LS_COMPAT_GGML_TYPES_H
#define LS_COMPAT_GGML_TYPES_H

#include "compat/ggml/host.h"

/* LS_TYPE_UNKNOWN if the plugin has no such type, or could not read its codebook from the host. */
enum ls_type ls_host_type(const struct gg_tensor *tensor);

#endif
