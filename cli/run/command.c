#include "cli/run/command.h"

#include "cli/common/util.h"
#include "cli/host/host.h"
#include "cli/host/locate.h"

#include <stdlib.h>
#include <string.h>

/* A tool is known by its file's name, or by that of the file that it links to. A copy such as llama-server-cuda is
 * the server. */
static const char *name_of(const char *path) {
    char real[PATH_MAX];
    const char *name = basename(path);
    if (!starts_with(name, "llama-") && realpath(path, real)) {
        name = basename(real);
    }
    return starts_with(name, "llama-server") ? "llama-server"
           : starts_with(name, "llama-")     ? text_of("%s", name)
                                             : NULL;
}

/* Takes the program at this word for the tool, unless it is only a wrapper. */
static bool adopt(struct command_line *command, char **word, const char *path) {
    const struct linkage linkage = linkage_of(path);
    const bool is_first = word == command->words;
    /* A wrapper may add to the search path, and so complete a program that is broken without it. */
    if (linkage.kind == LINKAGE_NO_PLUGIN || (linkage.kind == LINKAGE_BROKEN && is_first)) {
        fail("%s was not started: %s", path, linkage.problem);
    }
    const bool is_shared = linkage.kind == LINKAGE_SHARED;
    const char *name = is_shared && !linkage.llama ? basename(*word) : name_of(path);
    if (!is_shared && (linkage.kind == LINKAGE_OTHER || !name)) {
        return false;
    }
    command->tool = (struct tool){.name = name, .words = word};
    command->linkage = linkage;
    command->program = is_shared ? text_of("%s", path) : NULL;
    return true;
}

struct command_line command_read(const struct options *options) {
    size_t count = 0;
    while (options->tool[count]) {
        count++;
    }
    struct command_line command = {.words = (char **)allocate(count + MOST_ADDED_WORDS + 1, sizeof(char *))};
    memcpy((void *)command.words, (const void *)options->tool, count * sizeof(char *));
    command.tool.words = command.words;
    locate_tool(options, command.path);
    bool is_found = adopt(&command, command.words, command.path);
    /* A tool's name that no flag follows may be a mere argument, as in: compare.sh ./llama-bench */
    for (char **word = command.words + 1; !is_found && word[0] && word[1]; word++) {
        char path[PATH_MAX];
        is_found = starts_with(basename(*word), "llama-") && *word[1] == '-' && locate_program(*word, path) &&
                   adopt(&command, word, path);
    }
    return command;
}

void command_open_host(const struct command_line *command, const struct options *options) {
    const struct linkage *linkage = &command->linkage;
    struct options own = *options;
    char beside[PATH_MAX];
    if (linkage->llama) {
        own.host = linkage->llama;
    } else if (linkage->base && locate_library_beside(linkage->base, beside)) {
        own.host = beside;
    }
    host_disable_vulkan(options->devices);
    linkage_load_ggml(linkage);
    host_open(&own);
}
