#include "backend/stream.h"

#include "backend/buffer.h"
#include "backend/deferral.h"
#include "backend/executor.h"
#include "backend/self_check.h"
#include "backend/uploader.h"
#include "compat/ggml/dry_runs.h"
#include "compat/ggml/layouts.h"
#include "compat/ggml/looped_experts.h"
#include "compat/ggml/marks.h"
#include "compat/ggml/scheduler.h"
#include "env/log.h"
#include "kernels/cpu/runtime.h"

#include <stdlib.h>

enum { TRACKED_DOWNLOADS = 64, SMALLEST_STREAMED = 64 << 10 };

struct stream {
    struct gg_backend handle; /* first, so that a backend is its stream */
    struct ls_executor executor;
    void *handover; /* an event for copies to other streams, made on first use */
    /* Downloads since the last synchronize, to be spoiled if the work behind them turns out to have failed. */
    struct ls_transfer downloads[TRACKED_DOWNLOADS];
    int download_count;
    const struct gg_tensor *looped; /* the experts that were last uploaded whole, until a graph is computed */
    struct ls_uploader uploader;
    int threads;       /* for the uploader; 0 outside a context of llama.cpp, where it is not used */
    bool has_streamed; /* the uploader has been used since the queue was last drained */
    bool holds_host;   /* a copy on the queue reads or writes the host's memory */
    bool has_computed; /* since the last graph was optimized */
    bool busy;         /* hosts synchronize several times for each token, mostly with nothing queued */
};

static const uint8_t guid[16] = {'L',  'o',  'c',  'k',  's',  't',  'e',  'p',
                                 0x7a, 0x41, 0xd3, 0x0e, 0x95, 0x62, 0xbc, 0x18};

static atomic_int opened;
static _Thread_local struct ls_device *first_card;

struct ls_device *ls_take_first_card(void) {
    struct ls_device *card = first_card;
    first_card = NULL;
    return card;
}

int ls_streams_opened(void) {
    return opened;
}

static struct stream *stream_of(struct gg_backend *backend) {
    return (struct stream *)backend;
}

static struct stream *queue_on(struct gg_backend *backend) {
    struct stream *stream = stream_of(backend);
    ls_finish_deferred(stream->executor.device, stream->executor.queue);
    stream->busy = true;
    return stream;
}

static const char *get_name(struct gg_backend *backend) {
    return stream_of(backend)->executor.device->name;
}

void ls_set_threads(struct gg_backend *backend, int threads) {
    struct stream *stream = stream_of(backend);
    stream->threads = ls_knobs()->threads ? ls_knobs()->threads : (int)ls_min(ls_max(threads, 1), LS_MOST_THREADS);
    if (stream->executor.device->target.is_reference) {
        stream->executor.sm_count = stream->threads;
    }
}

/* The scheduler synchronizes before it copies each split's weights. To wait there would leave the bus idle during
 * every product, so the wait is deferred if the host cannot tell. */
static bool defers(struct stream *stream) {
    struct ls_executor *executor = &stream->executor;
    return stream->has_streamed && !stream->holds_host &&
           ls_executor_check(executor, ls_uploader_let_go(&stream->uploader, executor->device)) &&
           ls_defer(executor->device, executor->queue);
}

static void synchronize(struct gg_backend *backend) {
    struct stream *stream = stream_of(backend);
    ls_end_dry_runs();
    if (!stream->busy || defers(stream)) {
        return;
    }
    if (!ls_executor_drain(&stream->executor)) {
        for (int i = 0; i < stream->download_count; i++) {
            ls_spoil(&stream->downloads[i]);
        }
    }
    stream->download_count = 0;
    stream->busy = stream->has_streamed = stream->holds_host = false;
}

static void close_stream(struct gg_backend *backend) {
    struct stream *stream = stream_of(backend);
    struct ls_device *device = stream->executor.device;
    ls_finish_deferred(device, NULL);
    ls_executor_drain(&stream->executor);
    ls_uploader_close(&stream->uploader, device);
    ls_executor_close(&stream->executor);
    if (stream->handover) {
        device->driver->free_event(stream->handover);
    }
    ls_end_dry_runs();
    if (device->is_accel) {
        free(device); /* it was made for this backend */
    } else {
        first_card = NULL;
        ls_give_up_work();
    }
    free(stream);
}

static bool enqueue(struct stream *stream, const struct ls_transfer *rows) {
    struct ls_executor *executor = &stream->executor;
    return ls_executor_check(executor, executor->device->driver->transfer(executor->device, executor->queue, rows));
}

/* Sends weights or a cache from host memory. If it returns false, nothing was sent. */
static bool stream_in(struct stream *stream, const struct ls_transfer *upload) {
    struct ls_executor *executor = &stream->executor;
    if (!stream->threads || executor->device->is_accel || !ls_uploader_open(&stream->uploader, executor->device)) {
        return false;
    }
    stream->has_streamed = true;
    ls_executor_check(executor, ls_uploader_send(&stream->uploader, executor, upload, stream->threads));
    return true;
}

static void set_rows(struct gg_backend *backend, struct gg_tensor *tensor, const void *data, size_t offset, size_t size,
                     size_t rows, size_t tensor_pitch, size_t data_pitch) {
    const struct ls_transfer upload = ls_upload(tensor, data, offset, size, rows, tensor_pitch, data_pitch);
    struct stream *stream = queue_on(backend);
    if (rows != 1 || size < SMALLEST_STREAMED || !stream_in(stream, &upload)) {
        stream->holds_host = true;
        enqueue(stream, &upload);
    }
}

static void get_rows(struct gg_backend *backend, const struct gg_tensor *tensor, void *data, size_t offset, size_t size,
                     size_t rows, size_t tensor_pitch, size_t data_pitch) {
    if (stream_of(backend)->download_count == TRACKED_DOWNLOADS) {
        synchronize(backend);
    }
    struct stream *stream = queue_on(backend);
    const struct ls_transfer download = ls_download(tensor, data, offset, size, rows, tensor_pitch, data_pitch);
    stream->holds_host = true;
    if (enqueue(stream, &download)) {
        stream->downloads[stream->download_count++] = download;
    } else {
        ls_spoil(&download);
    }
}

static void set_tensor(struct gg_backend *backend, struct gg_tensor *tensor, const void *data, size_t offset,
                       size_t size) {
    if (!ls_is_looped_over(tensor)) {
        set_rows(backend, tensor, data, offset, size, 1, 0, 0);
    } else if (stream_of(backend)->looped != tensor) {
        /* The scheduler's source is the weights themselves, at the same offset. */
        set_rows(backend, tensor, (const char *)data - offset, 0, ls_host.tensor_bytes(tensor), 1, 0, 0);
        stream_of(backend)->looped = tensor;
    }
}

static void get_tensor(struct gg_backend *backend, const struct gg_tensor *tensor, void *data, size_t offset,
                       size_t size) {
    get_rows(backend, tensor, data, offset, size, 1, 0, 0);
}

/* Activations are left to the host's own copy: a full offload has only those, and should not pay for an uploader. */
static bool copy_from_host(struct gg_backend *from, struct gg_backend *to, const struct gg_tensor *src,
                           struct gg_tensor *dst) {
    if (ls_body_of(gg_buffer_of(src))->usage == GG_USAGE_COMPUTE ||
        ls_device_holding(dst) != stream_of(to)->executor.device) {
        return false;
    }
    struct gg_backend_vtable source = {0};
    ls_read_vtable(LS_BACKEND, from, &source);
    if (source.synchronize) {
        source.synchronize(from);
    }
    const struct ls_transfer upload = ls_tensor_to_tensor(src, dst);
    return stream_in(queue_on(to), &upload);
}

/* Between devices the copy joins the source's queue, and the target's queue waits for it. False has the host copy
 * instead. */
static bool copy_tensor(struct gg_backend *from, struct gg_backend *to, const struct gg_tensor *src,
                        struct gg_tensor *dst) {
    if (to->guid == guid && ls_is_in_host_memory(src)) {
        return copy_from_host(from, to, src, dst);
    }
    if (from->guid != guid || to->guid != guid) {
        return false;
    }
    struct stream *source = queue_on(from);
    struct ls_executor *target = &queue_on(to)->executor;
    const struct ls_device *device = source->executor.device;
    const struct ls_driver *driver = device->driver;
    if (ls_device_holding(src) != device || ls_device_holding(dst) != target->device ||
        target->device->driver != driver) {
        return false;
    }
    const bool hands_over = from != to && driver->new_event;
    if (hands_over && !source->handover) {
        source->handover = driver->new_event(device);
    }
    if (hands_over && !source->handover) {
        return false;
    }
    ls_finish_deferred(target->device, source->executor.queue);
    const struct ls_transfer copy = ls_tensor_to_tensor(src, dst);
    if (enqueue(source, &copy) && hands_over &&
        ls_executor_check(&source->executor, driver->signal(device, source->executor.queue, source->handover))) {
        ls_executor_check(target, driver->await(target->device, target->queue, source->handover));
    }
    if (atomic_load(&device->broken)) {
        atomic_store(&target->device->broken, true);
    }
    return true;
}

static enum gg_status compute(struct gg_backend *backend, struct gg_graph *graph) {
    const struct gg_graph known = ls_read_graph(graph);
    stream_of(backend)->looped = NULL;
    stream_of(backend)->has_computed = true;
    return ls_executor_run(&queue_on(backend)->executor, &known);
}

/* The host calls this for its largest graphs when it makes a context, so scratch does not grow in
 * mid-request. If reserving fails here, it is tried again, with a status, when a graph needs it. Those calls come in a
 * row, and the last is for the largest graph. One that follows a computed graph is for the next batch, which waits. */
static void optimize(struct gg_backend *backend, struct gg_graph *graph) {
    struct ls_executor *executor = &stream_of(backend)->executor;
    ls_note_expert_ids(graph);
    for (int i = 0; executor->device->is_accel && i < graph->n_nodes; i++) {
        ls_mark(graph->nodes[i], LS_MARK_ON_ACCEL);
    }
    if (ls_knobs()->fusion) {
        ls_order_graph(graph);
    }
    if (!stream_of(backend)->has_computed) {
        ls_executor_reserve(executor, ls_graph_scratch(&executor->device->target, graph));
    }
    stream_of(backend)->has_computed = false;
}

static void record_event(struct gg_backend *backend, struct gg_event *event) {
    struct ls_executor *executor = &queue_on(backend)->executor;
    if (event->context) {
        ls_executor_check(executor,
                          executor->device->driver->signal(executor->device, executor->queue, event->context));
    }
}

static void wait_for_event(struct gg_backend *backend, struct gg_event *event) {
    struct ls_executor *executor = &queue_on(backend)->executor;
    const struct ls_driver *driver = executor->device->driver;
    if (event->device->vtable.event_new != ls_new_event ||
        ((struct ls_device *)event->device->context)->driver != driver) {
        event->device->vtable.event_synchronize(event->device, event);
    } else if (event->context) {
        ls_executor_check(executor, driver->await(executor->device, executor->queue, event->context));
    }
}

struct gg_backend *ls_open_stream(struct gg_device *handle, const char *params) {
    static const struct gg_backend_vtable vtable = {
        .get_name = get_name,
        .free = close_stream,
        .set_tensor_async = set_tensor,
        .get_tensor_async = get_tensor,
        .set_tensor_2d_async = set_rows,
        .get_tensor_2d_async = get_rows,
        .cpy_tensor_async = copy_tensor,
        .synchronize = synchronize,
        .graph_compute = compute,
        .event_record = record_event,
        .event_wait = wait_for_event,
        .graph_optimize = optimize,
    };
    (void)params;
    struct stream *stream = calloc(1, sizeof *stream);
    if (!stream) {
        ls_log(LS_LOG_ERROR, "cannot start a backend: out of host memory");
        return NULL;
    }
    if (!ls_self_check(handle->context) || !ls_executor_open(&stream->executor, handle->context)) {
        free(stream);
        return NULL;
    }
    stream->handle.guid = guid;
    ls_init_backend(&stream->handle, &vtable, handle);
    if (!stream->executor.device->is_accel) {
        opened++;
        first_card = first_card ? first_card : stream->executor.device;
        ls_claim_work(handle);
    }
    return &stream->handle;
}

struct gg_event *ls_new_event(struct gg_device *handle) {
    const struct ls_device *device = handle->context;
    struct gg_event *event = calloc(1, sizeof *event);
    if (!event) {
        return NULL;
    }
    event->device = handle;
    if (device->driver->new_event) {
        event->context = device->driver->new_event(device);
        if (!event->context) {
            free(event);
            return NULL;
        }
    }
    return event;
}

void ls_free_event(struct gg_device *handle, struct gg_event *event) {
    if (event->context) {
        ((struct ls_device *)handle->context)->driver->free_event(event->context);
    }
    free(event);
}

void ls_await_event(struct gg_device *handle, struct gg_event *event) {
    struct ls_device *device = handle->context;
    if (event->context) {
        ls_succeeded(device, device->driver->await(device, NULL, event->context), "waiting for an event of",
                     device->name);
    }
}
