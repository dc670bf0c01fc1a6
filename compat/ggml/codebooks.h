/* The lookup tables of the IQ and 4-bit float formats, read out of the host's own dequantizers. */
#ifndef LS_COMPAT_GGML_CODEBOOKS_H
#define LS_COMPAT_GGML_CODEBOOKS_H

#include "kernels/numerics/formats.h"

/* All of them, laid out by ls_codebook_at. One that the host could not give is zeros. */
const int8_t *ls_codebooks(void);

bool ls_has_codebook(enum ls_codebook codebook);

#endif
