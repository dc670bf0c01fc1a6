/* The calls of cuBLAS and of the CUDA runtime that perf mode makes, on the CPU. MOCK_CUBLAS=wrong doubles
 * each result, and MOCK_CUBLAS=no-gpu has the runtime fail. */
#include <ggml.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC visibility push(default)

static bool is_planted(const char *fault) {
    const char *chosen = getenv("MOCK_CUBLAS");
    return chosen && strcmp(chosen, fault) == 0;
}

int cudaMalloc(void **memory, size_t size) {
    *memory = malloc(size);
    return !*memory;
}

int cudaFree(void *memory) {
    free(memory);
    return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    memcpy(to, from, size);
    return kind < 1 || kind > 3;
}

int cudaDeviceSynchronize(void) {
    return is_planted("no-gpu");
}

int cublasCreate_v2(void **handle) {
    *handle = (void *)handle;
    return 0;
}

/* Matrices are stored by columns. It takes only A transposed, f16 operands, and f32 sums and results. */
int cublasGemmEx(void *handle, int a_op, int b_op, int m, int n, int k, const float *alpha, const ggml_fp16_t *a,
                 int a_type, int a_stride, const ggml_fp16_t *b, int b_type, int b_stride, const float *beta, float *c,
                 int c_type, int c_stride, int sums, int algorithm) {
    if (!handle || a_op != 1 || b_op != 0 || a_type != 2 || b_type != 2 || c_type != 0 || *beta != 0 || sums != 68 ||
        algorithm != -1) {
        return 1;
    }
    static bool done; /* a test has one case, whose every call gives the same result */
    if (done) {
        return 0;
    }
    done = true;
    const float factor = is_planted("wrong") ? 2 * *alpha : *alpha;
    for (int column = 0; column < n; column++) {
        for (int row = 0; row < m; row++) {
            float sum = 0;
            for (int i = 0; i < k; i++) {
                sum += ggml_fp16_to_fp32(a[row * a_stride + i]) * ggml_fp16_to_fp32(b[column * b_stride + i]);
            }
            c[column * c_stride + row] = factor * sum;
        }
    }
    return 0;
}
