/* Finds the ggml that loaded the plugin, and fills in `ls_host` from it. */
#ifndef LS_COMPAT_GGML_BIND_H
#define LS_COMPAT_GGML_BIND_H

#include <stdbool.h>

/* Finds the ggml that the code at `caller` uses, and its ABI. For an unknown host it says why and returns false. */
bool ls_host_bind(const void *caller);

/* Tells the user that the bound host is refused, and why. */
void ls_refuse_host(const char *difference);

#endif
