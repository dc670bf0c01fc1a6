/* Moves runs of a row's elements to and from f32. The tuned kernels compute on such runs, in loops that vectorise. */
#ifndef LS_CPU_MISC_FLOATS_H
#define LS_CPU_MISC_FLOATS_H

#include "kernels/cpu/runtime.h"
#include "kernels/cpu/vector.h"

#define ls_read_floats LS_VARIANT(read_floats)
#define ls_write_floats LS_VARIANT(write_floats)

/* Elements first..first + count - 1 of a row of the view, in `room` unless they are neighbouring f32 already. Of a
 * quantized row it takes whole groups. */
const float *ls_read_floats(const struct ls_view *view, const int8_t *codebooks, const char *row, int64_t first,
                            int64_t count, float *room);

/* Stores values as ls_store_float does. They may be the very elements that they replace. */
void ls_write_floats(const struct ls_view *view, char *row, int64_t first, int64_t count, const float *values);

/* As ls_group_value, for the whole group. */
LS_FN void group_values(const struct ls_group *group, float *to) {
    LS_UNROLLED
    for (int i = 0; i < LS_GROUP; i += LS_LANES) {
        v_store(to + i, (u8v)(group->scale[i / 16] * v_to_float(v_load_i8(group->q + i)) - group->offset[i / 16]));
    }
}

#endif
