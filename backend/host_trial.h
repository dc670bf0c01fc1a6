/* The trial at load of a recent host, whose version does not vouch for its interface. */
#ifndef LS_BACKEND_HOST_TRIAL_H
#define LS_BACKEND_HOST_TRIAL_H

#include "compat/ggml/abi.h"

/* Checks the order of the host's slots and the places of its ops' parameters. Then has the host allocate, write, read,
 * copy, clear and compute on a reference device that is not listed. Returns NULL, or what differed. */
const char *ls_try_host(struct gg_registry *registry);

#endif
