#include "cli/run/sources.h"

#include "cli/common/util.h"

#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct setting model_file = {TOOL_MODEL_FILE};
static const struct setting model_url = {"-mu --model-url", "LLAMA_ARG_MODEL_URL", NULL};
static const struct setting repository = {TOOL_REPOSITORY};
static const struct setting repository_file = {"-hff --hf-file", "LLAMA_ARG_HF_FILE", NULL};
static const struct setting docker = {"-dr --docker-repo", "LLAMA_ARG_DOCKER_REPO", NULL};
static const struct setting draft_file = {TOOL_DRAFT_FILE};
static const struct setting draft_repository = {TOOL_DRAFT_REPOSITORY};
static const struct setting projector_file = {"-mm --mmproj", "LLAMA_ARG_MMPROJ", NULL};
static const struct setting projector_url = {"-mmu --mmproj-url", "LLAMA_ARG_MMPROJ_URL", NULL};
static const struct setting plain_built_in = {TOOL_FIM_FLAGS " --embd-gemma-default", NULL, ""};
static const struct setting windowed_built_in = {
    "--gpt-oss-20b-default --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default", NULL, ""};

/* A cache lies under the first of its variables that is set. */
struct place {
    const char *variable;
    const char *below;
};
static const struct place url_cache[] = {
    {"LLAMA_CACHE", ""}, {"XDG_CACHE_HOME", "/llama.cpp"}, {"HOME", "/.cache/llama.cpp"}, {0}};
static const struct place hub_cache[] = {{"LLAMA_CACHE", ""},
                                         {"HF_HUB_CACHE", ""},
                                         {"HUGGINGFACE_HUB_CACHE", ""},
                                         {"HF_HOME", "/hub"},
                                         {"XDG_CACHE_HOME", "/huggingface/hub"},
                                         {"HOME", "/.cache/huggingface/hub"},
                                         {0}};

static char *in_cache(const struct place *place, const char *name) {
    while (place[1].variable && !ls_env_foreign(place->variable)) {
        place++;
    }
    const char *root = ls_env_foreign(place->variable);
    return text_of("%s%s/%s", root ? root : "", place->below, name);
}

static struct source from_file(const char *path) {
    return (struct source){.kind = path ? SOURCE_FILE : SOURCE_NONE, .path = path};
}

static struct source downloaded(const char *path) {
    return path && access(path, R_OK) == 0 ? from_file(path) : (struct source){.kind = SOURCE_REMOTE};
}

static struct source from_url(const char *url) {
    char *address = text_of("%.*s", (int)strcspn(url, "?#"), url);
    const char *path = in_cache(url_cache, basename(address));
    free(address);
    return downloaded(path);
}

/* nftw passes no data of the caller's. */
static struct search {
    const char *file;  /* its path in the repository, or NULL */
    const char *quant; /* or NULL */
    char *found;
    char *projector;
} search;

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static bool is_wanted(const char *path) {
    const char *name = basename(path);
    if (search.file) {
        return ends_with(path, search.file) && strcmp(name, basename(search.file)) == 0;
    }
    const bool is_companion = strstr(name, "mmproj") || strstr(name, "imatrix") || starts_with(name, "mtp-");
    const bool is_later_part = strstr(name, "-of-0") && !strstr(name, "-00001-of-");
    return ends_with(name, ".gguf") && !is_companion && !is_later_part &&
           (!search.quant || strcasestr(name, search.quant));
}

/* Where no quant is named, llama.cpp prefers Q4_K_M. */
static int consider(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status;
    if (!search.projector && strstr(path + walk->base, "mmproj") && ends_with(path, ".gguf")) {
        search.projector = text_of("%s", path);
    }
    if (kind == FTW_F && is_wanted(path) && (!search.found || strcasestr(path + walk->base, "Q4_K_M"))) {
        free(search.found);
        search.found = text_of("%s", path);
    }
    return 0;
}

/* The name is USER/MODEL or USER/MODEL:QUANT. */
static struct source from_repository(const char *name, const char *file) {
    enum { OPEN_FOLDERS = 8 };
    const int user = (int)strcspn(name, "/");
    const char *model = name + user + (name[user] == '/');
    const char *colon = strchr(model, ':');
    char *folder = text_of("models--%.*s--%.*s/snapshots", user, name, (int)strcspn(model, ":"), model);
    char *snapshots = in_cache(hub_cache, folder);
    search = (struct search){.file = file, .quant = colon && strcmp(colon, ":latest") != 0 ? colon + 1 : NULL};
    nftw(snapshots, consider, OPEN_FOLDERS, 0);
    free(snapshots);
    free(folder);
    struct source source = downloaded(search.found);
    source.projector = search.projector;
    return source;
}

/* Beside a repository -m names a file in it, and beside a URL the place to download to. */
struct source source_of_model(const struct tool *tool) {
    const char *path = tool_chosen(tool, &model_file);
    const char *name = tool_chosen(tool, &repository);
    const char *file = tool_chosen(tool, &repository_file);
    const char *url = tool_chosen(tool, &model_url);
    if (tool_chosen(tool, &docker)) {
        return downloaded(NULL);
    }
    if (name) {
        return from_repository(name, file ? file : path);
    }
    if (url) {
        return path ? downloaded(path) : from_url(url);
    }
    if (tool_is_on(tool, &plain_built_in) || tool_is_on(tool, &windowed_built_in)) {
        return (struct source){.kind = SOURCE_BUILT_IN, .has_window = tool_is_on(tool, &windowed_built_in)};
    }
    return from_file(path);
}

struct source source_of_draft(const struct tool *tool) {
    const char *path = tool_chosen(tool, &draft_file);
    const char *name = tool_chosen(tool, &draft_repository);
    return name ? from_repository(name, path) : from_file(path);
}

struct source source_of_projector(const struct tool *tool) {
    static const struct setting finds = {"--mmproj-auto", "LLAMA_ARG_MMPROJ_AUTO", "--no-mmproj-auto --no-mmproj"};
    const char *path = tool_chosen(tool, &projector_file);
    const char *url = tool_chosen(tool, &projector_url);
    if (url) {
        return path ? downloaded(path) : from_url(url);
    }
    if (path && *path) {
        return from_file(path);
    }
    const bool looks = tool_may_be(tool, "llama-server llama-cli llama-mtmd-cli") &&
                       (!tool_chosen(tool, &finds) || tool_is_on(tool, &finds));
    return from_file(looks ? source_of_model(tool).projector : NULL);
}
