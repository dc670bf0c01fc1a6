#include "cli/run/router.h"

#include "cli/common/child.h"
#include "cli/common/util.h"
#include "cli/run/sources.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const struct setting preset_file = {"--models-preset", "LLAMA_ARG_MODELS_PRESET", NULL};
static const struct setting models_folder = {"--models-dir", "LLAMA_ARG_MODELS_DIR", NULL};

/* The router's flags win over every preset, and no preset can unset what [*] or a variable sets. So the settings that
 * run may change for one model move into each model's own preset. */
static const struct {
    struct setting setting;
    bool adds_up;
} moved[] = {{{TOOL_TAGS}, true},
             {{TOOL_DRAFT_TYPES}, true},
             {{TOOL_DRAFT_FILE}, false},
             {{TOOL_DRAFT_REPOSITORY}, false},
             {{TOOL_DRAFT_DEFAULT}, false}};

bool router_has_models(const struct tool *tool) {
    return tool_chosen(tool, &preset_file) || tool_chosen(tool, &models_folder);
}

/* The router adds this to the model's preset, beneath what the user wrote there. A name that no section can have is
 * left to [*]. */
static void imply(struct preset **presets, const char *name, const char *key, const char *value) {
    if (*name && !strchr(" \t", *name) && !strchr(name, ']')) {
        struct preset *preset = preset_named(presets, name);
        struct entry *entry = allocate(1, sizeof *entry);
        *entry = (struct entry){.key = key, .value = value, .is_implied = true, .next = preset->entries};
        preset->entries = entry;
    }
}

static bool is_gguf(const char *name) {
    return fnmatch("*.gguf", name, 0) == 0;
}

/* A subfolder holds one model, perhaps in parts, and perhaps its projector. */
static void add_subfolder(struct preset **presets, const char *path, const char *name) {
    DIR *folder = opendir(path);
    const char *model = NULL;
    const char *projector = NULL;
    for (const struct dirent *file; folder && (file = readdir(folder));) {
        if (is_gguf(file->d_name) && strstr(file->d_name, "mmproj")) {
            projector = text_of("%s/%s", path, file->d_name);
        } else if (is_gguf(file->d_name) && !(model && strstr(basename(model), "-00001-of-"))) {
            model = text_of("%s/%s", path, file->d_name);
        }
    }
    if (folder) {
        closedir(folder);
    }
    if (model) {
        imply(presets, name, "model", model);
    }
    if (model && projector) {
        imply(presets, name, "mmproj", projector);
    }
}

/* The router names a file's model by taking every ".gguf" out of the file's name. */
static char *model_name(const char *file) {
    char *name = text_of("%s", file);
    for (char *at = name; (at = strstr(at, ".gguf"));) {
        memmove(at, at + strlen(".gguf"), strlen(at) - strlen(".gguf") + 1);
    }
    return name;
}

static void add_folder(struct preset **presets, const char *path) {
    DIR *folder = opendir(path);
    if (!folder) {
        fail("cannot read the folder of models %s: %s", path, strerror(errno));
    }
    for (const struct dirent *file; (file = readdir(folder));) {
        const char *place = text_of("%s/%s", path, file->d_name);
        if (is_gguf(file->d_name)) {
            imply(presets, model_name(file->d_name), "model", place);
        } else if (!is_one_of(file->d_name, ". ..")) {
            add_subfolder(presets, place, basename(place));
        }
    }
    closedir(folder);
}

/* The list has lines such as "   1. USER/MODEL:QUANT". A model that it misses is left to [*]. */
static void add_cache(struct preset **presets, const char *program) {
    char *list = NULL;
    child_execute((const char *[]){program, "--cache-list", NULL}, &list);
    while (list) {
        const char *line = strsep(&list, "\n");
        int start = 0;
        if (sscanf(line, " %*[0-9]. %n", &start) == 0 && start > 0 && strchr(line, '/')) {
            imply(presets, line + start, "hf-repo", line + start);
        }
    }
}

static void move_into_preset(const struct tool *model, const struct setting *setting, bool adds_up) {
    const char *value = adds_up ? tool_all_chosen(model, setting) : tool_chosen(model, setting);
    tool_drop(model, setting);
    if (value && *value) {
        tool_set(model, setting, value);
    }
}

static struct tool routed(const struct tool *router, struct preset *preset, struct preset *shared) {
    return (struct tool){.name = "llama-server", .words = router->words, .preset = preset, .shared = shared};
}

struct router router_read(const struct tool *tool, const char *program) {
    struct router router = {0};
    const char *file = tool_chosen(tool, &preset_file);
    const char *folder = tool_chosen(tool, &models_folder);
    struct preset *any = preset_named(&router.presets, "*");
    if (file) {
        preset_read(file, &router.presets);
    }
    if (folder) {
        add_folder(&router.presets, folder);
    }
    if (program) {
        add_cache(&router.presets, program);
    }
    /* The user's entries of [*] are kept apart from the cures that it will get. */
    struct preset *shared = allocate(1, sizeof *shared);
    *shared = (struct preset){.name = "*", .entries = any->entries};
    any->entries = NULL;
    router.any_model = routed(tool, any, shared);
    int sections = 0;
    for (const struct preset *preset = any->next; preset; preset = preset->next) {
        sections++;
    }
    router.models = allocate((size_t)sections, sizeof *router.models);
    for (struct preset *preset = any->next; preset; preset = preset->next) {
        const struct tool model = routed(tool, preset, shared);
        if (source_of_model(&model).kind != SOURCE_NONE) {
            router.models[router.count++] = model;
        }
    }
    for (int i = 0; i < COUNT(moved); i++) {
        const struct setting *setting = &moved[i].setting;
        for (int model = 0; model < router.count; model++) {
            move_into_preset(&router.models[model], setting, moved[i].adds_up);
        }
        if (i == 0) { /* A model that appears later gets the tags, and no drafts. */
            move_into_preset(&router.any_model, setting, true);
        }
        tool_drop(&(struct tool){.preset = shared}, setting);
        tool_drop(tool, setting);
    }
    return router;
}

/* The file lives in memory, and goes when the router does. Its path names this process, so that it also serves a
 * router behind a wrapper that closes descriptors. */
void router_hand_over(const struct router *router, const struct tool *tool) {
    for (const struct entry *entry = router->any_model.shared->entries; entry; entry = entry->next) {
        preset_add(router->any_model.preset, entry->key, entry->value);
    }
    const int descriptor = memfd_create("presets", 0);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    if (file) {
        preset_write(router->presets, file);
    }
    if (!file || fflush(file) != 0) {
        fail("cannot write the router's presets: %s", strerror(errno));
    }
    tool_drop(tool, &preset_file);
    tool_set(tool, &preset_file, text_of("/proc/%d/fd/%d", (int)getpid(), descriptor));
}
