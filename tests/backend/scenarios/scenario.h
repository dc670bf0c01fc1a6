/* Scenarios drive the plugin through ggml's public interface, as a host does. */
#ifndef LS_TESTS_SCENARIO_H
#define LS_TESTS_SCENARIO_H

#include "tests/common/host.h"
#include "tests/common/util.h"

typedef struct ggml_tensor tensor;

struct stage {
    ggml_backend_reg_t reg;
    ggml_backend_dev_t device;
    ggml_backend_t backend; /* new for each scenario, unless it starts its own */
    bool on_gpu;
};

/* Counts a failure against the scenario under way, and prints the first few. Thread-safe. */
#define EXPECT(condition) expect(condition, "%s:%d: %s", __FILE__, __LINE__, #condition)
bool expect(bool holds, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool expect_bytes(const char *what, const void *got, const void *want, size_t size);

/* A graph of up to 16 nodes that ends in this one. */
struct ggml_cgraph *graph_of(struct ggml_context *ctx, tensor *node);

/* Places a context's tensors in a new buffer of this type, or ends the program. */
ggml_backend_buffer_t place_all(struct ggml_context *ctx, ggml_backend_buffer_type_t type);

/* Page-locked host memory of the device, or the end of the program. */
ggml_backend_buffer_t pinned_buffer(ggml_backend_dev_t device, size_t size);

/* The caller frees them. */
uint8_t *random_bytes(uint64_t seed, size_t size);

typedef void scenario(const struct stage *stage);
scenario describe_registry, check_device, check_declines;                          /* device.c */
scenario check_buffers, check_async, check_pinned, check_events, check_between;    /* copies.c */
scenario check_replay, check_rotation, check_threads, check_empty, check_launches; /* graphs.c */
scenario check_out_of_memory, check_bad_indices, check_wild_pointer;               /* errors.c */
scenario check_huge_mask;                                                          /* sizes.c */
scenario check_allocations;                                                        /* allocations.c */
scenario check_operands;                                                           /* operands.c */
scenario check_numerics1;                                                          /* numerics1.c */

/* These hold under one value of LOCKSTEP_GUARD each: strays.c, then layout.c. */
scenario check_read_past_end, check_write_past_end, check_weights_past_end, check_scratch_past_end;
scenario check_read_before_start, check_write_before_start, check_scratch_before_start, check_unwritten;
scenario check_scratch_at_end, check_scratch_at_start, check_scratch_unwritten, check_exact_sizes;

/* A sanitizer must stop each of these: misuse.c. */
scenario misuse_freed_buffer, misuse_odd_address, misuse_lost_backends, misuse_shared_backend;

#endif
