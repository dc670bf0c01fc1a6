/* Stands in for a libggml-cuda.so that was built to be linked, and so has no ggml_backend_init. Its devices are those
 * of the backend library that MOCK_PEER names. */
#include <dlfcn.h>
#include <stdlib.h>

__attribute__((visibility("default"))) void *ggml_backend_cuda_reg(void);

void *ggml_backend_cuda_reg(void) {
    void *library = dlopen(getenv("MOCK_PEER"), RTLD_NOW);
    void *(*init)(void) = library ? (void *(*)(void))dlsym(library, "ggml_backend_init") : NULL;
    return init ? init() : NULL;
}
