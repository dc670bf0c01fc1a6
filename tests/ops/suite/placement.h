/* A problem's tensors on one device. A problem has one placement at a time. */
#ifndef LS_TESTS_PLACEMENT_H
#define LS_TESTS_PLACEMENT_H

#include "tests/ops/suite/problem.h"

#include <ggml-backend.h>

enum scope {
    PLACE_ALL,
    PLACE_MAIN,  /* without the twins */
    PLACE_INPUTS /* ggml's allocator will place the rest */
};

struct placement {
    int count;
    ggml_backend_buffer_t buffers[MAX_SLOTS];
};

/* Whether the backend takes the node. Only Lockstep is asked about a type that the host was given. */
bool backend_accepts(ggml_backend_t backend, const tensor *node);

/* Whether LOCKSTEP_GUARD is on. */
bool plugin_guards_buffers(void);

/* Allocates and uploads the inputs. False when memory is short. Tensors have guard bytes between them; under
 * LOCKSTEP_GUARD each has a buffer of its own exact size instead, which is left as the plugin gives it. */
bool placement_open(struct placement *placement, struct problem *p, ggml_backend_t backend, enum scope scope);
void placement_close(struct placement *placement);

/* Before a run: restores the inputs that the graph overwrites and fills its results with `poison`. */
void placement_reset(const struct problem *p, uint8_t poison);

/* The guard bytes that follow a slot's tensor. There are none in a buffer of its own. */
struct ggml_tensor guard_after(const struct slot *slot);
enum { GUARD_BYTE = 0xff }; /* NaN in every float type, so that a stray read shows too */

#endif
