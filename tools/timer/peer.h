/* Puts a given libggml-cuda.so into a host, whether or not it was built to be loaded. */
#ifndef LS_TIMER_PEER_H
#define LS_TIMER_PEER_H

#include "cli/options/options.h"

/* Opens the host with the peer in it. Returns the name of the peer's first device. */
const char *peer_open(const struct options *options, const char *path);

#endif
