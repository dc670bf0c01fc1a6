/* What a kind of device must provide. There are two: a CUDA GPU and the reference device. */
#ifndef LS_BACKEND_DRIVER_H
#define LS_BACKEND_DRIVER_H

#include "compat/ggml/abi.h"
#include "compat/tiles/cards.h"
#include "kernels/trial.h"

#include <stdatomic.h>

enum { LS_MAX_DEVICES = 16, LS_BUFFER_ALIGNMENT = 128 };

struct ls_driver;

struct ls_device {
    struct gg_device handle;
    struct gg_buffer_type memory, pinned;
    const struct ls_driver *driver;
    struct {
        void *event;
        void *_Atomic queue; /* NULL when there is nothing to wait for */
    } deferred;              /* see backend/deferral.h */
    struct ls_target target;
    struct ls_card card; /* zeros for the reference device */
    int ordinal;
    bool is_accel;      /* see backend/accel.h */
    atomic_bool broken; /* a transfer or a kernel has failed, so its memory cannot be trusted */
    char name[32], pinned_name[40], description[320], bus_id[32];
    char self_check[256]; /* what the check of its arithmetic found, as a sentence; empty until it has passed */
    char tuning[896];     /* whether a tuning file is in use, in words */
};

/* Rows of bytes. Either side may be host memory or any device's of the same driver. */
struct ls_transfer {
    void *to;
    const void *from;
    size_t size, rows, to_pitch, from_pitch;
};

/* Functions that return int give 0 or a code for `explain`. Those that return a pointer give NULL on failure. */
struct ls_driver {
    const char *(*explain)(int code);
    void (*memory)(const struct ls_device *, size_t *available, size_t *total);
    int (*allocate)(const struct ls_device *, size_t size, void **memory);
    void (*release)(const struct ls_device *, void *memory);
    void *(*allocate_pinned)(const struct ls_device *, size_t size); /* kernels can write it too */
    void (*release_pinned)(void *memory);
    int (*map_pages)(const struct ls_device *, size_t *size, void **pages); /* rounds the size up */
    void (*unmap_pages)(const struct ls_device *, void *pages, size_t size);
    /* With no queue, these two return when the bytes have arrived. */
    int (*fill)(const struct ls_device *, void *queue, void *memory, uint8_t value, size_t size);
    int (*transfer)(const struct ls_device *, void *queue, const struct ls_transfer *);

    int (*open_queue)(const struct ls_device *, void **queue);
    void (*close_queue)(const struct ls_device *, void *queue);
    int (*drain)(const struct ls_device *, void *queue);
    int (*launch)(const struct ls_device *, int kernel, const union ls_kernel_args *, const struct ls_launch_config *);

    /* The rest are NULL on a device that finishes each call before it returns. */
    /* An upload from host memory, which has arrived for any later call. If it returns false, use `transfer`. */
    bool (*post)(const struct ls_device *, const struct ls_transfer *);
    bool (*is_pinned)(const void *host_memory);
    int (*run_trial)(const struct ls_device *, enum ls_instruction, struct ls_trial *);

    void *(*new_event)(const struct ls_device *);
    void (*free_event)(void *event);
    int (*signal)(const struct ls_device *, void *queue, void *event);
    int (*await)(const struct ls_device *, void *queue, void *event); /* with no queue, the caller waits */

    int (*begin_capture)(const struct ls_device *, void *queue);
    void *(*end_capture)(void *queue);
    int (*replay)(const struct ls_device *, void *queue, void *cuda_graph);
    void (*free_cuda_graph)(void *cuda_graph);
};

/* Fills in the driver, target, card, ordinal, description and bus id of each usable GPU, and returns their number.
 * With none, *why says why. */
int ls_find_cuda_devices(struct ls_device devices[LS_MAX_DEVICES], const char **why);

void ls_make_reference_device(struct ls_device *device);

#endif
