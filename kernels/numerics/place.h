/* place: makes each element of dst from one element of a source, or from a constant. Moved bits are kept.
 * Takes   elements of 1, 2, 4 or 16 bytes with any strides. One item is an element.
 *
 * patch: dst = a, then a window of dst is replaced by b or has b added. It is a copy and one more launch. */
#ifndef LS_NUMERICS_PLACE_H
#define LS_NUMERICS_PLACE_H

#include "kernels/numerics/binary.h"
#include "kernels/numerics/copy.h"

enum ls_place_mode {
    LS_PLACE_WRAP, /* a[(i + shift) mod a's size], with no negative shift */
    LS_PLACE_PAD,  /* a[i - shift], or outside a the filler */
    LS_PLACE_JOIN, /* a[i], or outside a b[i - shift] */
    LS_PLACE_BAND, /* a[i] where shift[0] <= i0 - i1 <= shift[1], else the filler */
    LS_PLACE_RAMP, /* filler + step * i0 */
    LS_PLACE_CAST, /* a in row-major order, from f32 to i32 or back */
};

struct ls_place_args {
    struct ls_view dst, a, b;
    int64_t shift[4];
    int mode;
    int element_bytes;
    float filler, step;
};

struct ls_patch_args {
    struct ls_copy_args whole; /* left out when dst is a */
    union {
        struct ls_copy_args set;
        struct ls_binary_args add;
    } window;
    int64_t adds;
};

/* Rounds toward zero. CPUs and GPUs differ on what does not fit, so that saturates, and NaN gives 0. */
LS_FN int32_t ls_to_i32(float x) {
    return fabsf(x) < 0x1p31F ? (int32_t)x : x > 0.0F ? INT32_MAX : x < 0.0F ? INT32_MIN : 0;
}

/* The element that goes to `at`, or NULL for the filler. */
LS_FN const char *ls_place_source(const struct ls_place_args *args, struct ls_index at) {
    if (args->mode == LS_PLACE_BAND) {
        const int64_t diagonal = at.i[0] - at.i[1];
        return diagonal >= args->shift[0] && diagonal <= args->shift[1] ? ls_element(&args->a, at) : NULL;
    }
    struct ls_index shifted;
    bool inside = true;
    for (int d = 0; d < 4; d++) {
        shifted.i[d] =
            args->mode == LS_PLACE_WRAP ? ls_wrap(at.i[d] + args->shift[d], args->a.ne[d]) : at.i[d] - args->shift[d];
        const int64_t in_a = args->mode == LS_PLACE_JOIN ? at.i[d] : shifted.i[d];
        inside &= in_a >= 0 && in_a < args->a.ne[d];
    }
    if (args->mode == LS_PLACE_JOIN) {
        return inside ? ls_element(&args->a, at) : ls_element(&args->b, shifted);
    }
    return inside ? ls_element(&args->a, shifted) : NULL;
}

struct ls_sixteen_bytes {
    uint64_t halves[2];
} __attribute__((aligned(16)));

LS_FN void ls_move_element(char *to, const char *from, int bytes) {
    switch (bytes) {
    case 1: *to = *from; break;
    case 2: *(uint16_t *)to = *(const uint16_t *)from; break;
    case 4: *(uint32_t *)to = *(const uint32_t *)from; break;
    default: *(struct ls_sixteen_bytes *)to = *(const struct ls_sixteen_bytes *)from;
    }
}

LS_FN int64_t ls_place_items(const struct ls_place_args *args) {
    return args->dst.ne[0] * ls_rows(&args->dst);
}

LS_FN bool ls_place_item(const struct ls_place_args *args, int64_t item) {
    const struct ls_index at = ls_unravel(&args->dst, args->dst.ne[0], item);
    char *to = ls_element(&args->dst, at);
    if (args->mode == LS_PLACE_RAMP) {
        ls_store_float(LS_F32, to, fmaf(args->step, (float)at.i[0], args->filler));
    } else if (args->mode == LS_PLACE_CAST) {
        const char *from = ls_element(&args->a, ls_unravel(&args->a, args->a.ne[0], item));
        if (args->dst.type == LS_I32) {
            *(int32_t *)to = ls_to_i32(*(const float *)from);
        } else {
            *(float *)to = (float)*(const int32_t *)from;
        }
    } else {
        const char *from = ls_place_source(args, at);
        if (!from) {
            ls_store_float(args->element_bytes == 2 ? (int)args->dst.type : LS_F32, to, args->filler);
        } else {
            ls_move_element(to, from, args->element_bytes);
        }
    }
    return true;
}

#endif
