#include "cli/doctor/nvml.h"

#include <dlfcn.h>
#include <stddef.h>

struct nvidia_driver nvml_ask(void) {
    struct nvidia_driver driver = {0};
    void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
    if (!library) {
        return driver;
    }
    int (*start)(void) = (int (*)(void))dlsym(library, "nvmlInit_v2");
    int (*version)(char *, unsigned) = (int (*)(char *, unsigned))dlsym(library, "nvmlSystemGetDriverVersion");
    int (*cuda)(int *) = (int (*)(int *))dlsym(library, "nvmlSystemGetCudaDriverVersion");
    int (*count)(unsigned *) = (int (*)(unsigned *))dlsym(library, "nvmlDeviceGetCount_v2");
    const char *(*explain)(int) = (const char *(*)(int))dlsym(library, "nvmlErrorString");
    if (!start || !version || !cuda || !count || !explain) {
        driver.error = "its library is too old";
        return driver;
    }
    int code = start();
    if (!code) {
        code = version(driver.version, sizeof driver.version);
    }
    if (!code) {
        code = cuda(&driver.cuda);
    }
    if (!code) {
        code = count(&driver.gpus);
    }
    driver.error = code ? explain(code) : NULL;
    return driver;
}
