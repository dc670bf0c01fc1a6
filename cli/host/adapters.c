#include "cli/host/adapters.h"

#include "cli/common/util.h"

#include <errno.h>
#include <string.h>
#include <time.h>

static bool is_same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* Returns the count if the file is not loaded as it is now. */
static int place_of(const struct adapters *adapters, const struct stat *file) {
    for (int place = 0; place < adapters->count; place++) {
        const struct stat *known = &adapters->loaded[place].file;
        if (known->st_dev == file->st_dev && known->st_ino == file->st_ino && known->st_size == file->st_size &&
            is_same_time(known->st_mtim, file->st_mtim) && is_same_time(known->st_ctim, file->st_ctim)) {
            return place;
        }
    }
    return adapters->count;
}

/* By address, so that a request which names the same file gets what the file holds now. */
static bool needs_file(const struct model *model, const char *path) {
    return path && path != model->options->lora;
}

bool adapters_holds(const struct adapters *adapters, const struct model *model, const char *path, float scale) {
    void *wanted = path ? model->adapter : NULL;
    if (needs_file(model, path)) {
        struct stat file;
        if (adapters->count == 0 || stat(path, &file) != 0 || place_of(adapters, &file) != 0) {
            return false;
        }
        wanted = adapters->loaded[0].handle;
    }
    return wanted == (adapters->has_applied ? adapters->applied : model->adapter) &&
           (!wanted || scale == (adapters->has_applied ? adapters->scale : 1));
}

/* File times advance in ticks of up to 10 ms. A file that has only just been written is therefore read after a pause,
 * so that any later write gives it another time. */
static int stat_after_tick(const char *path, struct stat *file) {
    const struct timespec tick = {.tv_nsec = 20000000};
    struct timespec now;
    if (stat(path, file) != 0 || clock_gettime(CLOCK_REALTIME, &now) != 0) {
        return -1;
    }
    const double age = difftime(now.tv_sec, file->st_ctim.tv_sec) * 1e9 + (double)(now.tv_nsec - file->st_ctim.tv_nsec);
    if (age < (double)tick.tv_nsec) {
        nanosleep(&tick, NULL);
    }
    return 0;
}

/* Puts the file's adapter first. One that has to make room is never the one applied, which was first before. */
static char *load(struct adapters *adapters, const struct model *model, const char *path) {
    struct loaded_adapter adapter = {0};
    if (stat_after_tick(path, &adapter.file) != 0) {
        return text_of("cannot open the adapter %s: %s", path, strerror(errno));
    }
    if (!S_ISREG(adapter.file.st_mode)) {
        return text_of("the adapter %s is not a regular file", path);
    }
    int place = place_of(adapters, &adapter.file);
    host_forget_errors();
    adapter.handle = place < adapters->count ? adapters->loaded[place].handle
                                             : ls_llama.llama_adapter_lora_init(model->handle, path);
    if (!adapter.handle) {
        return text_of("cannot load the adapter %s: %s", path, host_errors());
    }
    if (place == MOST_ADAPTERS) {
        ls_llama.llama_adapter_lora_free(adapters->loaded[--place].handle);
    }
    adapters->count += place == adapters->count;
    memmove(adapters->loaded + 1, adapters->loaded, (size_t)place * sizeof adapter);
    adapters->loaded[0] = adapter;
    return NULL;
}

char *adapters_apply(struct adapters *adapters, struct session *session, const char *path, float scale) {
    const struct model *model = session->model;
    if (adapters_holds(adapters, model, path, scale)) {
        return NULL;
    }
    void *handle = path ? model->adapter : NULL;
    if (needs_file(model, path)) {
        char *problem = load(adapters, model, path);
        if (problem) {
            return problem;
        }
        handle = adapters->loaded[0].handle;
    }
    if (ls_llama.llama_set_adapters_lora(session->context, &handle, handle != NULL, &scale) != 0) {
        fail("cannot change the adapter: %s", host_errors());
    }
    ls_llama.llama_memory_clear(session->memory, false);
    adapters->has_applied = true;
    adapters->applied = handle;
    adapters->scale = scale;
    return NULL;
}

void adapters_free(struct adapters *adapters) {
    for (int place = 0; place < adapters->count; place++) {
        ls_llama.llama_adapter_lora_free(adapters->loaded[place].handle);
    }
    *adapters = (struct adapters){0};
}
