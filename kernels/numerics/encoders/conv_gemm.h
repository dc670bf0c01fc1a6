/* conv_gemm: a convolution as im2col and a product, in which the filters are the weights and the windows are the
 * activations.
 * Sums    are those of matmul.h, over a window's elements by rising channel, depth, row and column, with zeros for what
 *         lies outside the input. Every K block is refined: an image's detail is small beside its brightness.
 * Split   into slabs of windows, whose operands and results are in scratch. A window's result is that of no other. */
#ifndef LS_NUMERICS_ENCODERS_CONV_GEMM_H
#define LS_NUMERICS_ENCODERS_CONV_GEMM_H

#include "kernels/numerics/encoders/convolution.h"
#include "kernels/numerics/matmul.h"

struct ls_conv_gemm_args {
    struct ls_convolution_args convolution; /* its result is contiguous */
    struct ls_matmul_args product;          /* of one slab, without the addresses that lie in scratch */
    int64_t places, volumes;                /* a slab has some places of one volume, or all places of several */
    int64_t filters_at;                     /* 0 if the product can read the filters where they are */
    int64_t windows_at, results_at;
};

LS_FN int64_t ls_volume_places(const struct ls_volumes *volumes) {
    return volumes->first.ne[0] * volumes->first.ne[1] * volumes->first.ne[2];
}

LS_FN struct ls_view ls_matrix_view(char *data, int type, int64_t length, int64_t rows) {
    const int64_t size = ls_block_bytes(type);
    const int64_t bytes = rows * length * size;
    const struct ls_view view = {data, {length, rows, 1, 1}, {size, length * size, bytes, bytes}, type};
    return view;
}

#endif
