#include "tests/ops/suite/placement.h"

#include "tests/common/host.h"
#include "tests/ops/suite/fork.h"

#include <stdlib.h>
#include <strings.h>

/* A buffer is a whole number of GPU pages, filled from its end, so that a kernel that reads past the first
 * input or the weights is likely to meet an unmapped page. */
#define PAGE (2 * MIB)
enum { GUARD_SIZE = 256 };

static size_t round_up(size_t size, size_t unit) {
    return (size + unit - 1) / unit * unit;
}

bool backend_accepts(ggml_backend_t backend, const tensor *node) {
    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
    if (node->src[0] && is_added_type(node->src[0]->type) && !host_reference_device(reg)) {
        return false;
    }
    return ggml_backend_supports_op(backend, node);
}

static bool is_placed(const struct slot *slot, enum scope scope) {
    return scope == PLACE_ALL || (slot->used && (scope == PLACE_MAIN || slot->tensor->op == GGML_OP_NONE));
}

bool plugin_guards_buffers(void) {
    const char *mode = getenv("LOCKSTEP_GUARD");
    return mode && *mode && strcasecmp(mode, "off") != 0;
}

static ggml_backend_buffer_t add_buffer(struct placement *placement, ggml_backend_buffer_type_t type, size_t size,
                                        enum scope scope, bool weights) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(type, size);
    placement->buffers[placement->count++] = buffer;
    /* Not every host sets the usage, so the runs under ggml's allocators go without. */
    if (buffer && weights && scope != PLACE_INPUTS) {
        ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
    return buffer;
}

static bool open_own_buffers(struct placement *placement, struct problem *p, ggml_backend_t backend, enum scope scope) {
    ggml_backend_buffer_type_t type = ggml_backend_get_default_buffer_type(backend);
    for (const struct slot *slot = p->slots; slot < p->slots + p->n_slots; slot++) {
        if (!is_placed(slot, scope)) {
            continue;
        }
        const size_t size = ggml_backend_buft_get_alloc_size(type, slot->tensor);
        ggml_backend_buffer_t buffer = add_buffer(placement, type, size ? size : 1, scope, slot->weight);
        if (!buffer || ggml_backend_tensor_alloc(buffer, slot->tensor, ggml_backend_buffer_get_base(buffer)) !=
                           GGML_STATUS_SUCCESS) {
            return false;
        }
    }
    return true;
}

static bool open_buffer(struct placement *placement, struct problem *p, ggml_backend_t backend, enum scope scope,
                        bool weights) {
    ggml_backend_buffer_type_t type = ggml_backend_get_default_buffer_type(backend);
    const size_t alignment = ggml_backend_buft_get_alignment(type);
    const size_t gap = round_up(GUARD_SIZE, alignment);
    size_t from_end[MAX_SLOTS] = {0};
    size_t used = 0;
    for (int i = 0; i < p->n_slots; i++) {
        if (p->slots[i].weight == weights && is_placed(&p->slots[i], scope)) {
            from_end[i] = used + round_up(ggml_backend_buft_get_alloc_size(type, p->slots[i].tensor), alignment);
            used = from_end[i] + gap;
        }
    }
    if (used == 0) {
        return true;
    }
    const size_t size = round_up(used, PAGE);
    ggml_backend_buffer_t buffer = add_buffer(placement, type, size, scope, weights);
    if (!buffer) {
        return false;
    }
    char *end = (char *)ggml_backend_buffer_get_base(buffer) + size;
    tensor all = host_window(buffer, end - used, used);
    ggml_backend_tensor_memset(&all, GUARD_BYTE, 0, used);
    for (int i = 0; i < p->n_slots; i++) {
        if (from_end[i] &&
            ggml_backend_tensor_alloc(buffer, p->slots[i].tensor, end - from_end[i]) != GGML_STATUS_SUCCESS) {
            return false;
        }
    }
    return true;
}

static void upload(const struct slot *slot) {
    tensor *t = slot->tensor;
    if (slot->source) {
        ggml_backend_tensor_copy(slot->source->tensor, t);
        return;
    }
    ggml_backend_tensor_set(t, slot->initial, 0, slot->period);
    const size_t size = ggml_nbytes(t);
    for (size_t done = slot->period; done < size; done *= 2) {
        const size_t step = size - done < done ? size - done : done;
        tensor from = host_window(t->buffer, t->data, step);
        tensor to = host_window(t->buffer, (char *)t->data + done, step);
        ggml_backend_tensor_copy(&from, &to);
    }
}

bool placement_open(struct placement *placement, struct problem *p, ggml_backend_t backend, enum scope scope) {
    placement->count = 0;
    for (tensor *t = ggml_get_first_tensor(p->ctx); t; t = ggml_get_next_tensor(p->ctx, t)) {
        t->buffer = NULL;
        t->data = t->extra = NULL;
    }
    const bool opened = plugin_guards_buffers() ? open_own_buffers(placement, p, backend, scope)
                                                : open_buffer(placement, p, backend, scope, false) &&
                                                      open_buffer(placement, p, backend, scope, true);
    if (!opened) {
        return false;
    }
    for (tensor *t = ggml_get_first_tensor(p->ctx); t; t = ggml_get_next_tensor(p->ctx, t)) {
        if (t->view_src && t->view_src->data && ggml_backend_view_init(t) != GGML_STATUS_SUCCESS) {
            return false;
        }
    }
    for (const struct slot *slot = p->slots; slot < p->slots + p->n_slots; slot++) {
        if (slot->tensor->op == GGML_OP_NONE && is_placed(slot, scope)) {
            upload(slot);
        }
    }
    return true;
}

void placement_close(struct placement *placement) {
    while (placement->count > 0) {
        ggml_backend_buffer_free(placement->buffers[--placement->count]);
    }
}

void placement_reset(const struct problem *p, uint8_t poison) {
    for (const struct slot *slot = p->slots; slot < p->slots + p->n_slots; slot++) {
        if (slot->written && slot->initial) {
            upload(slot);
        } else if (slot->written) {
            ggml_backend_tensor_memset(slot->tensor, poison, 0, ggml_nbytes(slot->tensor));
        }
    }
}

struct ggml_tensor guard_after(const struct slot *slot) {
    ggml_backend_buffer_t buffer = slot->tensor->buffer;
    char *start = (char *)slot->tensor->data + ggml_backend_buffer_get_alloc_size(buffer, slot->tensor);
    const char *end = (char *)ggml_backend_buffer_get_base(buffer) + ggml_backend_buffer_get_size(buffer);
    const size_t alignment = ggml_backend_buffer_get_alignment(buffer);
    const size_t size = (size_t)(end - start) % alignment + round_up(GUARD_SIZE, alignment);
    return host_window(buffer, start, plugin_guards_buffers() ? 0 : (size_t)min64((int64_t)size, end - start));
}
