#include "cli/run/traits.h"

#include "cli/common/child.h"
#include "cli/common/util.h"
#include "compat/llama/gguf.h"
#include "compat/llama/varying_graphs.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { POOLING_NONE = 0, POOLING_LAST = 3 };

/* The keys of Mamba and the delta nets, of RWKV, of LFM2 and of Kimi Linear. */
static const char *const recurrent_keys[] = {"ssm.", "wkv.", "shortconv.", "kda."};
/* llama.cpp gives these a window even where the file names none, and Phi-3 none even where it does. */
static const char windowed_architectures[] = "gemma2 llama4 exaone4";
static const char windowless_architectures[] = "phi3";

struct reading {
    const char *library;
    const char *path;
    struct traits traits;
};

/* The result lasts until the next call. */
static const char *key_of(const char *architecture, const char *name) {
    static char key[256];
    snprintf(key, sizeof key, "%s.%s", architecture, name);
    return key;
}

static void read_rope(void *file, const char *architecture, struct traits *traits) {
    const char *scaling = ls_gguf_text(file, key_of(architecture, "rope.scaling.type"));
    const long original = ls_gguf_number(file, key_of(architecture, "rope.scaling.original_context_length"));
    traits->trained_context = ls_gguf_number(file, key_of(architecture, "context_length"));
    traits->original_context = original ? original : traits->trained_context;
    /* In a split model the factors may lie in a later file. Phi-3's files name no type of scaling. */
    const bool is_split = ls_gguf_has_key_starting(file, "split.");
    traits->has_longrope = ls_gguf_has_tensor(file, "rope_factors_long.weight") ||
                           (is_split && (strcmp(scaling, "longrope") == 0 || (original && !*scaling)));
}

/* A file with two encoders names the type of each. */
static void read_images(void *file, struct traits *traits) {
    enum { GEMMA3_PATCHES = 16 }; /* of a token */
    const char *common = ls_gguf_text(file, "clip.projector_type");
    const char *type = *common ? common : ls_gguf_text(file, "clip.vision.projector_type");
    const long patch = ls_gguf_number(file, "clip.vision.patch_size");
    if (strcmp(type, "gemma3") == 0 && patch > 0) {
        const long side = ls_gguf_number(file, "clip.vision.image_size") / patch;
        traits->image_tokens = side * side / GEMMA3_PATCHES;
    }
    traits->has_joint_images = is_one_of(type, "gemma3 gemma4v gemma4uv");
}

static int read_traits(void *data) {
    struct reading *reading = data;
    struct traits *traits = &reading->traits;
    const char *problem = ls_gguf_bind(reading->library);
    if (problem) {
        fputs(problem, stderr);
        return STATUS_ERROR;
    }
    void *file = ls_gguf_open(reading->path);
    if (!file) {
        return 0;
    }
    const char *architecture = ls_gguf_text(file, "general.architecture");
    for (int i = 0; i < COUNT(recurrent_keys); i++) {
        traits->is_recurrent |= ls_gguf_has_key_starting(file, key_of(architecture, recurrent_keys[i]));
    }
    traits->is_encoder = strstr(architecture, "bert") || is_one_of(architecture, "gemma-embedding t5encoder");
    const bool names_window = ls_gguf_number(file, key_of(architecture, "attention.sliding_window")) > 0;
    traits->has_window = !traits->is_encoder && !is_one_of(architecture, windowless_architectures) &&
                         (names_window || is_one_of(architecture, windowed_architectures));
    const uint32_t pooling = ls_gguf_number(file, key_of(architecture, "pooling_type"));
    traits->pools_all_tokens = pooling != POOLING_NONE && pooling != POOLING_LAST;
    traits->pools_last_token = pooling == POOLING_LAST;
    traits->has_experts = ls_gguf_number(file, key_of(architecture, "expert_count")) > 0;
    traits->graph_warning = ls_warning_for_architecture(architecture);
    read_images(file, traits);
    read_rope(file, architecture, traits);
    return 0;
}

struct traits traits_of(struct source source, const char *ggml_library) {
    static const struct traits worst = {.is_assumed = true,
                                        .is_recurrent = true,
                                        .has_experts = true,
                                        .has_window = true,
                                        .pools_all_tokens = true,
                                        .has_longrope = true};
    struct stat status;
    if (source.kind == SOURCE_REMOTE) {
        return worst;
    }
    if (source.kind == SOURCE_BUILT_IN) {
        return (struct traits){.has_window = source.has_window, .has_experts = true};
    }
    if (source.kind == SOURCE_NONE || stat(source.path, &status) != 0 || !S_ISREG(status.st_mode)) {
        return (struct traits){0};
    }
    /* A child reads it, because ggml aborts on some damaged files, and a library's constructors must not touch this
     * process, which becomes the tool. */
    struct reading reading = {.library = ggml_library, .path = source.path};
    char *output = NULL;
    const int outcome = child_call(read_traits, &reading, sizeof reading, &output);
    if (outcome != 0) {
        fail("cannot read the metadata of %s: %.*s", source.path, (int)strcspn(output, "\n"), output);
    }
    free(output);
    return reading.traits;
}
