/* timesteps: a row of cosines and then of sines for each time, at the frequencies that rope has. One item is an
 * element, and the last one of an odd row is +0. */
#ifndef LS_NUMERICS_ENCODERS_TIMESTEPS_H
#define LS_NUMERICS_ENCODERS_TIMESTEPS_H

#include "kernels/numerics/view.h"

enum { LS_TIMESTEP_POWERS = 16 };

struct ls_timesteps_args {
    struct ls_view dst, times;
    double decay[LS_TIMESTEP_POWERS]; /* the ratio of neighbouring frequencies, to the powers 1, 2, 4, ... */
};

LS_FN int64_t ls_timesteps_items(const struct ls_timesteps_args *args) {
    return args->dst.ne[0] * args->dst.ne[1];
}

LS_FN bool ls_timesteps_item(const struct ls_timesteps_args *args, int64_t item) {
    const struct ls_index at = ls_unravel(&args->dst, args->dst.ne[0], item);
    const int64_t half = args->dst.ne[0] / 2;
    const int64_t pair = at.i[0] < half ? at.i[0] : at.i[0] - half;
    double turns = 0.15915494309189535; /* per radian */
    for (int bit = 0; bit < LS_TIMESTEP_POWERS; bit++) {
        turns *= pair >> bit & 1 ? args->decay[bit] : 1.0;
    }
    float sine = 0.0F;
    float cosine = 0.0F;
    ls_sincos_turns(turns * *(const float *)(args->times.data + at.i[1] * args->times.nb[0]), &sine, &cosine);
    ls_store_float(LS_F32, ls_element(&args->dst, at), at.i[0] < half ? cosine : pair < half ? sine : 0.0F);
    return true;
}

#endif
