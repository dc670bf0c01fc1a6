/* copy: moves elements between views, converting their type, and gathers or scatters whole rows.
 * Takes   any strides. Equal types keep their bits. One item is an element, or 32 when a side is quantized.
 * Fails   on a row index out of range, without touching that row's memory; a gathered row reads as NaN. */
#ifndef LS_NUMERICS_COPY_H
#define LS_NUMERICS_COPY_H

#include "kernels/numerics/quantize.h"
#include "kernels/numerics/unpack.h"
#include "kernels/numerics/view.h"

enum ls_copy_mode {
    LS_COPY_IN_ORDER, /* shapes may differ: elements pair up in row-major order */
    LS_COPY_GATHER,   /* dst row (i1, i2, i3) is src row (index[i1, i2, i3], i2, i3) */
    LS_COPY_SCATTER,  /* src row (i1, i2, i3) goes to dst row (index[i1, i2, i3], i2, i3); index repeats */
};

struct ls_copy_args {
    struct ls_view dst, src, index;
    const int8_t *codebooks;
    int64_t mode;
};

LS_FN int ls_copy_width(const struct ls_copy_args *args) {
    return ls_is_quantized((int)args->src.type) || ls_is_quantized((int)args->dst.type) ? LS_GROUP : 1;
}

LS_FN int64_t ls_copy_items(const struct ls_copy_args *args) {
    const struct ls_view *walked = args->mode == LS_COPY_SCATTER ? &args->src : &args->dst;
    return walked->ne[0] / ls_copy_width(args) * ls_rows(walked);
}

/* Gives a view the shape of another with as many elements, if its own lie at one stride. */
LS_FN bool ls_reshape(struct ls_view *view, const struct ls_view *other) {
    if (view->ne[0] == other->ne[0] && view->ne[1] == other->ne[1] && view->ne[2] == other->ne[2]) {
        return true;
    }
    int64_t elements = 1;
    for (int d = 0; d < 4; elements *= view->ne[d++]) {
        if (ls_is_quantized((int)view->type) || (view->ne[d] > 1 && view->nb[d] != elements * view->nb[0])) {
            return false;
        }
    }
    for (int d = 0; d < 4; d++) {
        view->ne[d] = other->ne[d];
        view->nb[d] = d ? view->nb[d - 1] * view->ne[d - 1] : view->nb[0];
    }
    return true;
}

/* Gives both sides of a copy in order one shape, if it can. */
LS_FN bool ls_match_shapes(struct ls_copy_args *args) {
    return ls_reshape(&args->dst, &args->src) || ls_reshape(&args->src, &args->dst);
}

LS_FN void ls_copy_element(const struct ls_copy_args *args, char *to, const char *from) {
    if (args->dst.type == LS_F8) {
        *(uint8_t *)to =
            args->src.type == LS_F8 ? *(const uint8_t *)from : ls_to_f8(ls_load_float((int)args->src.type, from));
    } else if (args->src.type == LS_F8) {
        ls_store_float((int)args->dst.type, to, ls_from_f8(*(const uint8_t *)from));
    } else if (args->src.type != args->dst.type) {
        ls_store_float((int)args->dst.type, to, ls_load_float((int)args->src.type, from));
    } else if (ls_block_bytes((int)args->src.type) == 2) {
        *(uint16_t *)to = *(const uint16_t *)from;
    } else {
        *(uint32_t *)to = *(const uint32_t *)from;
    }
}

/* Exactly one side is quantized. */
LS_FN void ls_copy_group(const struct ls_copy_args *args, struct ls_index to, struct ls_index from) {
    char *dst = ls_row_at(&args->dst, to.i[1], to.i[2], to.i[3]);
    const char *src = ls_row_at(&args->src, from.i[1], from.i[2], from.i[3]);
    if (ls_is_quantized((int)args->src.type)) {
        struct ls_group group;
        ls_unpack((int)args->src.type, args->codebooks, src, from.i[0], &group);
        for (int i = 0; i < LS_GROUP; i++) {
            ls_store_float((int)args->dst.type, dst + (to.i[0] * LS_GROUP + i) * args->dst.nb[0],
                           ls_group_value(&group, i));
        }
    } else {
        float x[LS_GROUP];
        for (int i = 0; i < LS_GROUP; i++) {
            x[i] = ls_load_float((int)args->src.type, src + (from.i[0] * LS_GROUP + i) * args->src.nb[0]);
        }
        char *block = dst + to.i[0] * args->dst.nb[0];
        if (args->dst.type == LS_IQ4_NL) {
            ls_quantize_iq4_nl(args->codebooks + ls_codebook_at(LS_CODEBOOK_IQ4), x, block);
        } else {
            ls_quantize((int)args->dst.type, x, block, ls_block_bytes((int)args->dst.type), 0, 1);
        }
    }
}

LS_FN int64_t ls_copy_row_index(const struct ls_view *index, struct ls_index at) {
    const struct ls_index place = {{at.i[1], ls_wrap(at.i[2], index->ne[1]), ls_wrap(at.i[3], index->ne[2]), 0}};
    return ls_load_index((int)index->type, ls_element(index, place));
}

LS_FN bool ls_copy_item(const struct ls_copy_args *args, int64_t item) {
    const int width = ls_copy_width(args);
    const int shift = width == 1 ? 0 : 5;
    struct ls_index to;
    struct ls_index from;
    if (args->mode == LS_COPY_SCATTER) {
        to = from = ls_unravel(&args->src, args->src.ne[0] >> shift, item);
        to.i[1] = ls_copy_row_index(&args->index, from);
        if (to.i[1] < 0 || to.i[1] >= args->dst.ne[1]) {
            return false;
        }
    } else if (args->mode == LS_COPY_GATHER) {
        to = from = ls_unravel(&args->dst, args->dst.ne[0] >> shift, item);
        from.i[1] = ls_copy_row_index(&args->index, to);
        if (from.i[1] < 0 || from.i[1] >= args->src.ne[1]) {
            to.i[0] *= width;
            for (int i = 0; i < width; i++, to.i[0]++) {
                ls_store_float(LS_F32, ls_element(&args->dst, to), ls_nan());
            }
            return false;
        }
    } else {
        to = ls_unravel(&args->dst, args->dst.ne[0] >> shift, item);
        from = ls_unravel(&args->src, args->src.ne[0] >> shift, item);
    }
    if (width == 1) {
        ls_copy_element(args, ls_element(&args->dst, to), ls_element(&args->src, from));
    } else {
        ls_copy_group(args, to, from);
    }
    return true;
}

#endif
