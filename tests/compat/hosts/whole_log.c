/* llama.cpp's tools print through a thread that they do not wait for, so on a busy machine they lose the end of their
 * text and their log. Preloaded, this drains that thread at exit. */
#include <dlfcn.h>
#include <stddef.h>

__attribute__((destructor)) static void drain(void) {
    void *(*main_log)(void) = (void *(*)(void))dlsym(RTLD_DEFAULT, "_Z15common_log_mainv");
    void (*pause_log)(void *) = (void (*)(void *))dlsym(RTLD_DEFAULT, "_Z16common_log_pauseP10common_log");
    if (main_log && pause_log) {
        pause_log(main_log());
    }
}
