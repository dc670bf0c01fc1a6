/* Streams weights from host memory to a device, in chunks. The CPU's threads copy a chunk into pinned memory, a queue
 * of its own carries it to a ring on the device, and the queue that computes moves it into place in its turn. So the
 * three work at once, and the next weights cross the bus during the product with the present ones. */
#ifndef LS_BACKEND_UPLOADER_H
#define LS_BACKEND_UPLOADER_H

#include "backend/executor.h"

enum { LS_RING_CHUNKS = 8 };

/* All zeros until it is opened. */
struct ls_uploader {
    bool is_tried, is_open;
    bool reads_source; /* the queue copies from the caller's memory, which was pinned already */
    void *queue;
    char *pinned;
    struct ls_memory ring;
    void *arrived[LS_RING_CHUNKS], *taken[LS_RING_CHUNKS]; /* events for each place in the ring */
    unsigned sent;
};

/* Returns whether it is open. It tries only once, and warns if that fails. */
bool ls_uploader_open(struct ls_uploader *uploader, const struct ls_device *device);

/* The executor's queue must have been drained. */
void ls_uploader_close(struct ls_uploader *uploader, const struct ls_device *device);

/* Puts an upload of one row on the executor's queue. These two return 0 or a code of the driver. */
int ls_uploader_send(struct ls_uploader *uploader, const struct ls_executor *executor, const struct ls_transfer *upload,
                     int threads);

/* Returns once the memory that was sent from is no longer read. */
int ls_uploader_let_go(struct ls_uploader *uploader, const struct ls_device *device);

#endif
