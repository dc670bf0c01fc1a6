/* copy and place. What models do to large tensors goes by runs, and the rest item by item. */
#include "kernels/cpu/items.h"
#include "kernels/cpu/misc/runs.h"

enum { TRANSPOSED_RUN = 64, SHORTEST_RUN = 8 };

static int copy_items(const struct ls_copy_args *args, const struct ls_launch_config *how);
static int place_items(const struct ls_place_args *args, const struct ls_launch_config *how);
LS_ITEM_KERNEL(copy_items, copy)
LS_ITEM_KERNEL(place_items, place)

LS_FN void move_elements(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t count, int bytes) {
    if (to_stride == bytes && from_stride == bytes && count >= SHORTEST_RUN) {
        memmove(to, from, (size_t)(count * bytes));
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        ls_move_element(to + i * to_stride, from + i * from_stride, bytes);
    }
}

static bool copy_run(const void *opaque, struct ls_index at, int64_t count) {
    const struct ls_copy_args *args = opaque;
    _Alignas(64) float room[LONGEST_RUN];
    struct ls_index to = at;
    struct ls_index from = at;
    if (args->mode == LS_COPY_SCATTER) {
        to.i[1] = ls_copy_row_index(&args->index, at);
    } else if (args->mode == LS_COPY_GATHER) {
        from.i[1] = ls_copy_row_index(&args->index, at);
    }
    if (to.i[1] < 0 || to.i[1] >= args->dst.ne[1]) {
        return false;
    }
    if (from.i[1] < 0 || from.i[1] >= args->src.ne[1]) {
        for (; to.i[0] < at.i[0] + count; to.i[0]++) {
            ls_store_float(LS_F32, ls_element(&args->dst, to), ls_nan());
        }
        return false;
    }
    if (args->src.type != args->dst.type) {
        write_run(&args->dst, to, count,
                  ls_read_floats(&args->src, args->codebooks, row_of(&args->src, from), at.i[0], count, room));
    } else if (args->src.type == LS_F16 || args->src.type == LS_BF16) {
        move_elements(ls_element(&args->dst, to), args->dst.nb[0], ls_element(&args->src, from), args->src.nb[0], count,
                      2);
    } else {
        move_elements(ls_element(&args->dst, to), args->dst.nb[0], ls_element(&args->src, from), args->src.nb[0], count,
                      4);
    }
    return true;
}

static void exchange_first_dimensions(struct ls_view *view) {
    const struct ls_view was = *view;
    for (int d = 0; d < 2; d++) {
        view->ne[d] = was.ne[1 - d];
        view->nb[d] = was.nb[1 - d];
    }
}

static bool moves_by_runs(int64_t type) {
    return ls_is_float((int)type) || type == LS_I32;
}

int LS_VARIANT(copy)(const struct ls_copy_args *args, const struct ls_launch_config *how) {
    struct ls_copy_args copy = *args;
    const bool in_order = copy.mode == LS_COPY_IN_ORDER;
    const bool dequantizes = ls_is_quantized((int)copy.src.type);
    if (!moves_by_runs(copy.dst.type) || !(dequantizes || moves_by_runs(copy.src.type)) ||
        (in_order && !ls_match_shapes(&copy))) {
        return copy_items(args, how);
    }
    if (in_order && copy.dst.ne[0] < SHORTEST_RUN && copy.dst.ne[1] > copy.dst.ne[0]) {
        exchange_first_dimensions(&copy.dst);
        exchange_first_dimensions(&copy.src);
    }
    const bool transposes = copy.src.nb[0] > copy.src.nb[1] || copy.dst.nb[0] > copy.dst.nb[1];
    return ls_for_runs(copy_run, &copy, how, copy.mode == LS_COPY_SCATTER ? &copy.src : &copy.dst,
                       transposes ? TRANSPOSED_RUN : LONGEST_RUN);
}

static bool wrap_run(const void *opaque, struct ls_index at, int64_t count) {
    const struct ls_place_args *args = opaque;
    struct ls_index from;
    for (int d = 0; d < 4; d++) {
        from.i[d] = ls_wrap(at.i[d] + args->shift[d], args->a.ne[d]);
    }
    for (const int64_t end = at.i[0] + count; at.i[0] < end; from.i[0] = 0) {
        const int64_t length = ls_min(end - at.i[0], args->a.ne[0] - from.i[0]);
        move_elements(ls_element(&args->dst, at), args->dst.nb[0], ls_element(&args->a, from), args->a.nb[0], length,
                      4);
        at.i[0] += length;
    }
    return true;
}

static bool fill_run(const void *opaque, struct ls_index at, int64_t count) {
    const struct ls_place_args *args = opaque;
    _Alignas(64) float room[LONGEST_RUN];
    for (int64_t i = 0; i < count; i++) {
        room[i] = args->filler;
    }
    write_run(&args->dst, at, count, room);
    return true;
}

/* Copies one operand of a join to the window of dst that starts at `corner`, as 32-bit words. */
static int copy_to_window(const struct ls_place_args *args, struct ls_index corner, const struct ls_view *src,
                          const struct ls_launch_config *how) {
    struct ls_copy_args copy = {.dst = args->dst, .src = *src, .mode = LS_COPY_IN_ORDER};
    if (args->element_bytes == sizeof(struct ls_sixteen_bytes)) { /* only contiguous rows have such elements */
        copy.src.ne[0] *= sizeof(struct ls_sixteen_bytes) / sizeof(int32_t);
        copy.dst.nb[0] = copy.src.nb[0] = sizeof(int32_t);
    }
    copy.dst.data = ls_element(&args->dst, corner);
    copy.dst.type = copy.src.type = LS_I32;
    memcpy(copy.dst.ne, copy.src.ne, sizeof copy.dst.ne);
    return LS_VARIANT(copy)(&copy, how);
}

static int join(const struct ls_place_args *args, const struct ls_launch_config *how) {
    struct ls_index second;
    memcpy(second.i, args->shift, sizeof second.i);
    const int code = copy_to_window(args, (struct ls_index){{0}}, &args->a, how);
    return code ? code : copy_to_window(args, second, &args->b, how);
}

int LS_VARIANT(place)(const struct ls_place_args *args, const struct ls_launch_config *how) {
    if (args->mode == LS_PLACE_JOIN && args->element_bytes >= (int)sizeof(int32_t)) {
        return join(args, how);
    }
    if (args->mode == LS_PLACE_WRAP && args->element_bytes == sizeof(int32_t)) {
        return ls_for_runs(wrap_run, args, how, &args->dst, LONGEST_RUN);
    }
    if (args->mode == LS_PLACE_BAND && args->shift[0] > args->shift[1]) {
        return ls_for_runs(fill_run, args, how, &args->dst, LONGEST_RUN);
    }
    return place_items(args, how);
}
