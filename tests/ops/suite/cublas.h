/* cuBLAS, loaded at run time, as a yardstick for GEMMs: f16 by f16, summed and stored in f32. */
#ifndef LS_TESTS_CUBLAS_H
#define LS_TESTS_CUBLAS_H

#include "tests/ops/suite/problem.h"

struct gemm;

/* For a placed product of two plain matrices, with `copies` of the weights decoded to f16. NULL if cuBLAS
 * cannot be used, which is said once, or if memory is short. */
struct gemm *gemm_open(const tensor *product, int64_t copies);
void gemm_close(struct gemm *gemm);

/* Multiplies by each copy so many times, and waits. */
bool gemm_run(const struct gemm *gemm, int64_t times);

/* The last `size` bytes of the result. */
bool gemm_read_end(const struct gemm *gemm, void *bytes, size_t size);

#endif
