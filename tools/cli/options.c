#include "tools/cli/options.h"

#include "tools/cli/util.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Four caches of this many cells still fit the host's 32-bit sizes. */
enum { MAX_DEPTH = 1 << 24 };

static const char usage[] =
    "Usage: lockstep run [OPTION...] -- TOOL [ARG...]\n"
    "       lockstep probe [OPTION...] MODEL.gguf\n"
    "       lockstep --help | --version\n"
    "\n"
    "run starts a llama.cpp tool on the plugin: every layer on its devices, flash\n"
    "attention on, --fit off and Vulkan off, unless the tool's flags or LLAMA_ARG_\n"
    "variables say otherwise.\n"
    "  --probe              probe the tool's model first; do not start on a mismatch\n"
    "\n"
    "probe feeds the same tokens under many schedules and compares the logits, bit\n"
    "for bit, with those of one-token decoding.\n"
    "  --device NAME[,...]  any backend's devices, such as CPU (default: the plugin's)\n"
    "  --cache-type-k TYPE  type of the cached keys (default: f16)\n"
    "  --cache-type-v TYPE  type of the cached values (default: f16)\n"
    "  --flash-attn on|off  (default: on)\n"
    "  --depth N            prefill N tokens before the compared ones (default: 0)\n"
    "  --seed N             which tokens to draw (default: 1)\n"
    "  --json               print one JSON object in place of the table\n"
    "\n"
    "Both take:\n"
    "  --quick              probe every schedule, on few tokens\n"
    "  --host PREFIX        the llama.cpp to use (default: LOCKSTEP_HOST, the one the\n"
    "                       tool or llama-server belongs to, the checkout's .local/host)\n"
    "  --plugin PATH        the backend library (default: beside this program)\n"
    "\n"
    "Exit status: 0 if all is equal, 1 on a difference, 2 on an error.\n"
    "Once run has started the tool, the status is the tool's.\n";

static void answer_if_asked(const char *word) {
    const bool help = is_one_of(word, "--help -h");
    if (help || strcmp(word, "--version") == 0) {
        fputs(help ? usage : "lockstep " LS_VERSION "\n", stdout);
        exit(EXIT_SUCCESS);
    }
}

/* The value of "NAME VALUE" or "NAME=VALUE" at *cursor, or NULL if another option stands there. */
static const char *value_of(char ***cursor, const char *name) {
    const char *word = **cursor;
    const size_t length = strlen(name);
    if (!starts_with(word, name) || (word[length] != '\0' && word[length] != '=')) {
        return NULL;
    }
    const char *value = word[length] == '=' ? word + length + 1 : *++*cursor;
    if (!value || !*value || strcmp(value, "--") == 0) {
        fail("%s needs a value", name);
    }
    return value;
}

static bool take_text(char ***cursor, const char *name, const char **text) {
    const char *value = value_of(cursor, name);
    *text = value ? value : *text;
    return value != NULL;
}

static uint64_t number_of(const char *name, const char *value, uint64_t max) {
    char *end = NULL;
    errno = 0;
    const uint64_t number = strtoull(value, &end, 10);
    if (!isdigit((unsigned char)*value) || *end || errno || number > max) {
        fail("%s takes a whole number from 0 to %" PRIu64 ", not \"%s\"", name, max, value);
    }
    return number;
}

static bool take_switch(const char *word, const char *name, bool *set) {
    const bool found = strcmp(word, name) == 0;
    *set = *set || found;
    return found;
}

static bool take_probe_option(char ***cursor, struct options *options) {
    const char *value = NULL;
    if (take_text(cursor, "--seed", &value)) {
        options->seed = number_of("--seed", value, UINT32_MAX);
    } else if (take_text(cursor, "--depth", &value)) {
        options->depth = (int)number_of("--depth", value, MAX_DEPTH);
    } else if (take_text(cursor, "--flash-attn", &value)) {
        if (!is_one_of(value, "on off")) {
            fail("--flash-attn takes on or off, not \"%s\"", value);
        }
        options->flash_attention = strcmp(value, "on") == 0;
    }
    return value || take_switch(**cursor, "--json", &options->json) ||
           take_text(cursor, "--device", &options->devices) ||
           take_text(cursor, "--cache-type-k", &options->cache_type_k) ||
           take_text(cursor, "--cache-type-v", &options->cache_type_v);
}

static void take_option(char ***cursor, struct options *options) {
    const char *word = **cursor;
    const bool run = options->command == COMMAND_RUN;
    answer_if_asked(word);
    if (!take_switch(word, "--quick", &options->quick) && !take_text(cursor, "--host", &options->host) &&
        !take_text(cursor, "--plugin", &options->plugin) &&
        !(run ? take_switch(word, "--probe", &options->probe) : take_probe_option(cursor, options))) {
        fail("%s has no option %s; %s", run ? "run" : "probe", word,
             run ? "the tool's own flags go after its name" : "see lockstep --help");
    }
}

static void parse_run(char **cursor, struct options *options) {
    for (; *cursor && **cursor == '-' && strcmp(*cursor, "--") != 0; cursor++) {
        take_option(&cursor, options);
    }
    options->tool = *cursor && strcmp(*cursor, "--") == 0 ? cursor + 1 : cursor;
    if (!options->tool[0]) {
        fail("run needs a tool, as in: lockstep run -- llama-server -m MODEL.gguf");
    }
    if (options->quick && !options->probe) {
        fail("--quick shortens the probe, so run takes it only with --probe");
    }
}

static void parse_probe(char **cursor, struct options *options) {
    bool options_ended = false;
    for (; *cursor; cursor++) {
        if (!options_ended && **cursor == '-') {
            if (!take_switch(*cursor, "--", &options_ended)) {
                take_option(&cursor, options);
            }
        } else if (options->model) {
            fail("probe takes one model, but got %s and %s", options->model, *cursor);
        } else {
            options->model = *cursor;
        }
    }
    if (!options->model) {
        fail("probe needs a model, as in: lockstep probe MODEL.gguf");
    }
}

struct options options_parse(char **argv) {
    struct options options = {
        .cache_type_k = "f16", .cache_type_v = "f16", .flash_attention = true, .seed = 1};
    if (!argv[0] || !argv[1]) {
        fputs(usage, stderr);
        exit(STATUS_ERROR);
    }
    answer_if_asked(argv[1]);
    if (strcmp(argv[1], "run") == 0) {
        options.command = COMMAND_RUN;
        parse_run(argv + 2, &options);
    } else if (strcmp(argv[1], "probe") == 0) {
        options.command = COMMAND_PROBE;
        parse_probe(argv + 2, &options);
    } else {
        fail("there is no command \"%s\"; the commands are run and probe (see lockstep --help)", argv[1]);
    }
    return options;
}
