#include "tests/ops/suite/cublas.h"

#include "tests/common/host.h"
#include "tests/ops/suite/inputs.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The toolkit's numbers, so that the suite builds without it. Every call returns 0 for success. */
enum { TO_DEVICE = 1, TO_HOST = 2, ON_DEVICE = 3 };
enum { AS_IT_IS = 0, TRANSPOSED = 1, REAL_F32 = 0, REAL_F16 = 2, SUMS_IN_F32 = 68, ANY_ALGORITHM = -1 };

static struct {
    int (*allocate)(void **, size_t);
    int (*release)(void *);
    int (*copy)(void *, const void *, size_t, int);
    int (*wait)(void);
    int (*create)(void **);
    int (*multiply)(void *, int, int, int, int, int, const void *, const void *, int, int, const void *, int, int,
                    const void *, void *, int, int, int, int);
    void *handle;
} cuda;

struct gemm {
    int m, n, k;
    int64_t copies;
    char *weights, *activations, *result; /* on the GPU */
};

static bool bind(const char *library, const char *name, void *function) {
    static const char *const versions[] = {".13", ".12", ""};
    void *address = NULL;
    for (int64_t i = 0; i < COUNT(versions) && !address; i++) {
        char file[32];
        snprintf(file, sizeof file, "%s%s", library, versions[i]);
        void *handle = dlopen(file, RTLD_NOW | RTLD_LOCAL);
        address = handle ? dlsym(handle, name) : NULL;
    }
    memcpy(function, (const void *)&address, sizeof address);
    return address;
}

/* NULL, or why cuBLAS cannot be used. */
static const char *start(void) {
    const char *runtime = "libcudart.so";
    const char *blas = "libcublas.so";
    if (!bind(runtime, "cudaMalloc", &cuda.allocate) || !bind(runtime, "cudaFree", &cuda.release) ||
        !bind(runtime, "cudaMemcpy", &cuda.copy) || !bind(runtime, "cudaDeviceSynchronize", &cuda.wait)) {
        return "there is no libcudart.so";
    }
    if (cuda.wait() != 0) {
        return "the CUDA runtime finds no GPU";
    }
    if (!bind(blas, "cublasCreate_v2", &cuda.create) || !bind(blas, "cublasGemmEx", &cuda.multiply)) {
        return "there is no libcublas.so";
    }
    return cuda.create(&cuda.handle) == 0 ? NULL : "it does not start";
}

static bool is_usable(void) {
    static bool tried;
    static bool usable;
    if (!tried) {
        const char *obstacle = start();
        if (obstacle) {
            printf("cuBLAS is not timed: %s\n", obstacle);
        }
        tried = true;
        usable = !obstacle;
    }
    return usable;
}

struct conversion {
    const tensor *t;
    uint8_t *bytes;
    ggml_fp16_t *halves;
};

static void convert_rows(void *arg, int64_t begin, int64_t end) {
    const struct conversion *job = arg;
    const int64_t length = job->t->ne[0];
    float *values = allocate((size_t)length * sizeof *values);
    for (int64_t row = begin; row < end; row++) {
        decode_row(job->t, job->bytes, row_index(job->t, row), values);
        encode(GGML_TYPE_F16, values, job->halves + row * length, length);
    }
    free(values);
}

/* The case's own values: a GPU's clock, and so its speed, depends on the bits that it multiplies. */
static bool upload_as_halves(const tensor *t, int64_t copies, char **to) {
    const size_t size = (size_t)ggml_nelements(t) * sizeof(ggml_fp16_t);
    struct conversion job = {t, download(t), allocate(size)};
    parallel_for(t->ne[1], t->ne[0], convert_rows, &job);
    bool ok = cuda.allocate((void **)to, size * copies) == 0 && cuda.copy(*to, job.halves, size, TO_DEVICE) == 0;
    for (int64_t i = 1; i < copies && ok; i++) {
        ok = cuda.copy(*to + i * size, *to, size, ON_DEVICE) == 0;
    }
    free(job.bytes);
    free(job.halves);
    return ok;
}

struct gemm *gemm_open(const tensor *product, int64_t copies) {
    if (!is_usable()) {
        return NULL;
    }
    struct gemm *gemm = allocate(sizeof *gemm);
    *gemm = (struct gemm){
        .m = (int)product->ne[0], .n = (int)product->ne[1], .k = (int)product->src[0]->ne[0], .copies = copies};
    if (!upload_as_halves(product->src[0], copies, &gemm->weights) ||
        !upload_as_halves(product->src[1], 1, &gemm->activations) ||
        cuda.allocate((void **)&gemm->result, ggml_nbytes(product)) != 0) {
        gemm_close(gemm);
        return NULL;
    }
    return gemm;
}

void gemm_close(struct gemm *gemm) {
    if (gemm) {
        cuda.release(gemm->weights);
        cuda.release(gemm->activations);
        cuda.release(gemm->result);
    }
    free(gemm);
}

bool gemm_run(const struct gemm *gemm, int64_t times) {
    const float one = 1;
    const float zero = 0;
    const size_t size = (size_t)gemm->m * gemm->k * sizeof(ggml_fp16_t);
    bool ok = true;
    for (int64_t i = 0; i < times * gemm->copies; i++) {
        ok &= cuda.multiply(cuda.handle, TRANSPOSED, AS_IT_IS, gemm->m, gemm->n, gemm->k, &one,
                            gemm->weights + i % gemm->copies * size, REAL_F16, gemm->k, gemm->activations, REAL_F16,
                            gemm->k, &zero, gemm->result, REAL_F32, gemm->m, SUMS_IN_F32, ANY_ALGORITHM) == 0;
    }
    return cuda.wait() == 0 && ok;
}

bool gemm_read_end(const struct gemm *gemm, void *bytes, size_t size) {
    return cuda.copy(bytes, gemm->result + (size_t)gemm->m * gemm->n * sizeof(float) - size, size, TO_HOST) == 0;
}
