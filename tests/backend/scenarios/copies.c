/* Every way that bytes reach and leave a device. */
#include "tests/backend/scenarios/chain.h"

#include <ggml-cpu.h>
#include <stdlib.h>
#include <string.h>

/* A tensor, and the bytes that it should hold. */
struct mirror {
    struct ggml_context *ctx;
    ggml_backend_buffer_t buffer;
    tensor *t;
    size_t size;
    uint8_t *want;
};

/* Quantized weights, which a backend might store in a layout of its own. */
static struct mirror mirror_new(ggml_backend_buffer_type_t type, int64_t rows, uint64_t seed) {
    struct mirror m = {.ctx = host_context(4)};
    m.t = ggml_new_tensor_2d(m.ctx, GGML_TYPE_Q6_K, 512, rows);
    m.buffer = place_all(m.ctx, type);
    ggml_backend_buffer_set_usage(m.buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    m.size = ggml_nbytes(m.t);
    m.want = random_bytes(seed, m.size);
    ggml_backend_tensor_set(m.t, m.want, 0, m.size);
    return m;
}

static void mirror_free(struct mirror *m) {
    ggml_backend_buffer_free(m->buffer);
    ggml_free(m->ctx);
    free(m->want);
}

static void mirror_check(const struct mirror *m, const char *what) {
    uint8_t *got = download(m->t);
    expect_bytes(what, got, m->want, m->size);
    free(got);
}

/* Runs of bytes at odd places: one, several with gaps on either side or none, and one source row for all. */
static const struct region {
    size_t offset, size, rows, tensor_pitch, data_pitch;
} regions[] = {{0, 1, 1, 0, 0},   {1001, 4099, 1, 0, 0},    {3, 33, 40, 420, 50}, {840, 420, 9, 420, 420},
               {7, 1, 300, 2, 3}, {421, 100, 5, 1000, 100}, {5, 64, 4, 100, 0}};
enum { REGION_ROWS = 64, REGION_BYTES = 8192 };

/* With no backend, the calls are the buffer's own. */
static void write_region(ggml_backend_t backend, tensor *t, const struct region *r, const uint8_t *data) {
    if (backend) {
        ggml_backend_tensor_set_2d_async(backend, t, data, r->offset, r->size, r->rows, r->tensor_pitch, r->data_pitch);
        ggml_backend_synchronize(backend);
    } else {
        ggml_backend_tensor_set_2d(t, data, r->offset, r->size, r->rows, r->tensor_pitch, r->data_pitch);
    }
}

static void read_region(ggml_backend_t backend, const tensor *t, const struct region *r, uint8_t *data) {
    if (backend) {
        ggml_backend_tensor_get_2d_async(backend, t, data, r->offset, r->size, r->rows, r->tensor_pitch, r->data_pitch);
        ggml_backend_synchronize(backend);
    } else {
        ggml_backend_tensor_get_2d(t, data, r->offset, r->size, r->rows, r->tensor_pitch, r->data_pitch);
    }
}

static void check_regions(ggml_backend_t backend, struct mirror *m) {
    for (const struct region *r = regions; r < regions + COUNT(regions); r++) {
        uint8_t *data = random_bytes(r->offset + 100, REGION_BYTES);
        uint8_t got[REGION_BYTES] = {0};
        uint8_t want[REGION_BYTES] = {0};
        for (size_t row = 0; row < r->rows; row++) {
            memcpy(m->want + r->offset + row * r->tensor_pitch, data + row * r->data_pitch, r->size);
            memcpy(want + row * r->data_pitch, data + row * r->data_pitch, r->size);
        }
        char what[64];
        snprintf(what, sizeof what, "writing %zu rows of %zu bytes", r->rows, r->size);
        write_region(backend, m->t, r, data);
        mirror_check(m, what);
        snprintf(what, sizeof what, "reading %zu rows of %zu bytes", r->rows, r->size);
        read_region(backend, m->t, r, got);
        expect_bytes(what, got, want, sizeof got);
        free(data);
    }
}

/* More small writes than a device would hold back, each over part of the last, from bytes that change at once. */
static void check_burst(struct mirror *m) {
    uint8_t data[REGION_BYTES];
    for (size_t i = 0; i < 200; i++) {
        const size_t offset = i * 997 % (m->size - sizeof data);
        memset(data, (int)i, sizeof data);
        memcpy(m->want + offset, data, sizeof data);
        ggml_backend_tensor_set(m->t, data, offset, sizeof data);
    }
    mirror_check(m, "a burst of writes");
}

/* Small writes that a device can send together, of every size and alignment. The byte between two must stay. */
static void check_scattered(struct mirror *m) {
    uint8_t *data = random_bytes(7, m->size);
    for (size_t offset = 0, size = 1; offset + size <= m->size; offset += ++size) {
        memcpy(m->want + offset, data + offset, size);
        ggml_backend_tensor_set(m->t, data + offset, offset, size);
    }
    mirror_check(m, "scattered writes");
    free(data);
}

void check_buffers(const struct stage *stage) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(stage->device);
    struct mirror m = mirror_new(type, REGION_ROWS, 1);
    EXPECT((uintptr_t)ggml_backend_buffer_get_base(m.buffer) % ggml_backend_buft_get_alignment(type) == 0);
    mirror_check(&m, "a whole tensor");
    check_regions(NULL, &m);
    check_burst(&m);
    check_scattered(&m);

    ggml_backend_tensor_memset(m.t, 0xa7, 1003, 517);
    memset(m.want + 1003, 0xa7, 517);
    mirror_check(&m, "memset");

    tensor *view = ggml_view_2d(m.ctx, m.t, m.t->ne[0], 3, m.t->nb[1], 5 * m.t->nb[1]);
    EXPECT(ggml_backend_view_init(view) == GGML_STATUS_SUCCESS);
    ggml_backend_tensor_set(view, m.want, 11, 700);
    memcpy(m.want + view->view_offs + 11, m.want, 700);
    mirror_check(&m, "a write to a view");

    ggml_backend_buffer_clear(m.buffer, 0x5c);
    memset(m.want, 0x5c, m.size);
    mirror_check(&m, "clear");
    mirror_free(&m);
}

/* Uploads, graphs and downloads queue up behind each other, with one synchronize at the end. */
static void check_queue_order(const struct stage *stage, uint8_t *memory, int rounds) {
    struct chain chain = chain_new(stage->device, 1, 2);
    const size_t in = ggml_nbytes(chain.x);
    const size_t out = ggml_nbytes(chain.y);
    uint8_t *results = memory + rounds * in;
    uint8_t *want = allocate(rounds * out);
    for (int i = 0; i < rounds; i++) {
        chain_draw(&chain, chain.x);
        ggml_backend_tensor_get(chain.x, memory + i * in, 0, in);
        float *y = chain_expected(&chain);
        memcpy(want + i * out, y, out);
        free(y);
    }
    memset(results, 0xff, rounds * out);
    for (int i = 0; i < rounds; i++) {
        ggml_backend_tensor_set_async(stage->backend, chain.x, memory + i * in, 0, in);
        EXPECT(ggml_backend_graph_compute_async(stage->backend, chain.graph) == GGML_STATUS_SUCCESS);
        ggml_backend_tensor_get_async(stage->backend, chain.y, results + i * out, 0, out);
    }
    ggml_backend_synchronize(stage->backend);
    for (int i = 0; i < rounds; i++) {
        chain_compare(&chain, "queued results", (float *)(results + i * out), (float *)(want + i * out));
    }
    free(want);
    chain_free(&chain);
}

enum { QUEUED_ROUNDS = 150, QUEUED_BYTES = sizeof(float) * (CHAIN_WIDTH + CHAIN_ROWS) * QUEUED_ROUNDS };

void check_async(const struct stage *stage) {
    struct mirror m = mirror_new(ggml_backend_dev_buffer_type(stage->device), REGION_ROWS, 3);
    check_regions(stage->backend, &m);
    mirror_free(&m);
    uint8_t *memory = allocate(QUEUED_BYTES);
    check_queue_order(stage, memory, QUEUED_ROUNDS);
    free(memory);
}

void check_pinned(const struct stage *stage) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_host_buffer_type(stage->device);
    ggml_backend_buffer_t buffer = pinned_buffer(stage->device, QUEUED_BYTES);
    EXPECT(ggml_backend_buffer_is_host(buffer) && ggml_backend_buffer_get_type(buffer) == type);
    check_queue_order(stage, ggml_backend_buffer_get_base(buffer), QUEUED_ROUNDS);
    ggml_backend_buffer_free(buffer);

    struct mirror m = mirror_new(type, REGION_ROWS, 4);
    check_regions(NULL, &m);
    expect_bytes("pinned memory, read directly", m.t->data, m.want, m.size);
    mirror_free(&m);
}

/* Large enough that a GPU is still copying when a call that failed to wait returns. */
static int64_t slow_rows(const struct stage *stage) {
    return stage->on_gpu ? 80000 : 100;
}

void check_events(const struct stage *stage) {
    ggml_backend_event_t event = ggml_backend_event_new(stage->device);
    if (!EXPECT(event != NULL)) {
        return;
    }
    ggml_backend_t second = host_start(stage->device);
    ggml_backend_event_synchronize(event); /* never recorded: nothing to wait for */
    struct mirror m = mirror_new(ggml_backend_dev_buffer_type(stage->device), slow_rows(stage), 5);
    ggml_backend_buffer_t buffer = pinned_buffer(stage->device, 2 * m.size);
    uint8_t *sent = ggml_backend_buffer_get_base(buffer);
    uint8_t *got = sent + m.size;
    const size_t tail = 4096; /* the last bytes to arrive */
    for (int round = 1; round <= 3; round++) {
        memset(sent, round, m.size);
        ggml_backend_tensor_set_async(stage->backend, m.t, sent, 0, m.size);
        ggml_backend_event_record(event, stage->backend);
        ggml_backend_event_wait(second, event);
        ggml_backend_tensor_get_async(second, m.t, got, m.size - tail, tail);
        ggml_backend_event_record(event, second);
        ggml_backend_event_synchronize(event);
        expect_bytes("a second backend, after waiting for an event", got, sent, tail);

        ggml_backend_tensor_get_async(stage->backend, m.t, got, 0, m.size);
        ggml_backend_event_record(event, stage->backend);
        ggml_backend_event_synchronize(event);
        expect_bytes("the host, after waiting for an event", got + m.size - tail, sent, tail);
        ggml_backend_synchronize(stage->backend);
        ggml_backend_synchronize(second);
    }
    ggml_backend_event_free(event);
    ggml_backend_free(second);
    ggml_backend_buffer_free(buffer);
    mirror_free(&m);
}

/* The asynchronous copy follows what its source has queued, and precedes what its target queues next. */
static void check_copy(ggml_backend_t from, ggml_backend_t to, ggml_backend_dev_t pinning, int64_t rows) {
    struct mirror source = mirror_new(ggml_backend_get_default_buffer_type(from), rows, 6);
    struct mirror target = mirror_new(ggml_backend_get_default_buffer_type(to), rows, 7);
    const size_t size = source.size;
    char what[96];
    snprintf(what, sizeof what, "a copy from %s to %s", ggml_backend_name(from), ggml_backend_name(to));
    ggml_backend_tensor_copy(source.t, target.t);
    memcpy(target.want, source.want, size);
    mirror_check(&target, what);

    ggml_backend_buffer_t buffer = pinned_buffer(pinning, 2 * size);
    uint8_t *sent = memset(ggml_backend_buffer_get_base(buffer), 0x3d, size);
    snprintf(what, sizeof what, "a queued copy from %s to %s", ggml_backend_name(from), ggml_backend_name(to));
    ggml_backend_tensor_set_async(from, source.t, sent, 0, size);
    ggml_backend_tensor_copy_async(from, to, source.t, target.t);
    ggml_backend_tensor_get_async(to, target.t, memset(sent + size, 0, size), 0, size);
    ggml_backend_synchronize(to);
    expect_bytes(what, sent + size, sent, size);
    ggml_backend_synchronize(from);
    ggml_backend_buffer_free(buffer);
    mirror_free(&target);
    mirror_free(&source);
}

void check_between(const struct stage *stage) {
    const size_t last = ggml_backend_reg_dev_count(stage->reg) - 2; /* before the ACCEL device */
    ggml_backend_t others[] = {host_start(stage->device), host_start(ggml_backend_reg_dev_get(stage->reg, last)),
                               host_start(host_reference_device(stage->reg)), ggml_backend_cpu_init()};
    const int64_t rows = slow_rows(stage) / 4;
    check_copy(stage->backend, stage->backend, stage->device, rows);
    for (int64_t i = 0; i < COUNT(others); i++) {
        check_copy(stage->backend, others[i], stage->device, rows);
        check_copy(others[i], stage->backend, stage->device, rows);
        ggml_backend_free(others[i]);
    }
}
