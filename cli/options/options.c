#include "cli/options/options.h"

#include "cli/common/util.h"
#include "cli/options/usage.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Four caches of this many cells still fit the host's 32-bit sizes. */
enum { MAX_DEPTH = 1 << 24 };

static const struct {
    const char *name;
    const char *files; /* for messages */
    int least_files;
    int most_files;
} commands[] = {
    [COMMAND_RUN] = {"run", "", 0, 0},
    [COMMAND_PROBE] = {"probe", "MODEL.gguf", 1, 1},
    [COMMAND_SCORE] = {"score", "MODEL.gguf", 1, 2},
    [COMMAND_RECORD] = {"record", "--prompt TEXT MODEL.gguf RECEIPT.json", 2, 2},
    [COMMAND_VERIFY] = {"verify", "MODEL.gguf RECEIPT.json", 2, 2},
    [COMMAND_DOCTOR] = {"doctor", "", 0, 1},
    [COMMAND_TUNE] = {"tune", "", 0, 1},
    [COMMAND_WORKER] = {"worker", "MODEL.gguf", 1, 1},
};

/* Sets of commands. */
enum {
    RUN = 1 << COMMAND_RUN,
    PROBE = 1 << COMMAND_PROBE,
    WORKER = 1 << COMMAND_WORKER,
    SCORE = 1 << COMMAND_SCORE | WORKER, /* the worker has all of score's flags */
    RECORD = 1 << COMMAND_RECORD,
    VERIFY = 1 << COMMAND_VERIFY,
    ALL = RUN | PROBE | SCORE | RECORD | VERIFY | 1 << COMMAND_DOCTOR | 1 << COMMAND_TUNE,
};

/* The kinds after SWITCH take a value. */
enum kind { ANSWER, SWITCH, TEXT, ON_OFF, WHOLE, SEED, FRACTION };

struct flag {
    const char *name;
    unsigned commands;
    enum kind kind;
    size_t field; /* its offset in struct options */
    int least;    /* for a fraction, 0 if it may be 0 */
    int most;
    char letter;
};

#define FIELD(name) .field = offsetof(struct options, name)
static const struct flag flags[] = {
    {"help", ALL, ANSWER, .letter = 'h'},
    {"version", ALL, .kind = ANSWER},
    {"host", ALL, TEXT, FIELD(host)},
    {"plugin", ALL, TEXT, FIELD(plugin)},
    {"probe", RUN, SWITCH, FIELD(probe)},
    {"strict", RUN, SWITCH, FIELD(strict)},
    {"quick", RUN | PROBE, SWITCH, FIELD(quick)},
    {"device", PROBE | SCORE | RECORD | VERIFY, TEXT, FIELD(devices)},
    {"lora", PROBE | SCORE | RECORD | VERIFY, TEXT, FIELD(lora)},
    {"cpu-moe", PROBE | SCORE | RECORD | VERIFY, SWITCH, FIELD(cpu_moe)},
    {"cache-type-k", PROBE | SCORE | RECORD | VERIFY, TEXT, FIELD(cache_type_k)},
    {"cache-type-v", PROBE | SCORE | RECORD | VERIFY, TEXT, FIELD(cache_type_v)},
    {"flash-attn", PROBE | SCORE | RECORD | VERIFY, ON_OFF, FIELD(flash_attention)},
    {"context", PROBE | SCORE | RECORD | VERIFY, WHOLE, FIELD(context), 1, MAX_DEPTH},
    {"family", VERIFY, TEXT, FIELD(family)},
    {"gpu-layers", PROBE | SCORE, WHOLE, FIELD(gpu_layers), 0, INT32_MAX},
    {"moe-cache", PROBE | SCORE, WHOLE, FIELD(moe_cache), 1, INT32_MAX},
    {"moe-cache-cpu-share", PROBE | SCORE, FRACTION, FIELD(moe_cache_cpu_share), 0, 1},
    {"seed", PROBE, SEED, FIELD(seed)},
    {"depth", PROBE, WHOLE, FIELD(depth), 0, MAX_DEPTH},
    {"json", PROBE, SWITCH, FIELD(json)},
    {"mmproj", PROBE, TEXT, FIELD(mmproj)},
    {"mmproj-device", PROBE, TEXT, FIELD(mmproj_device)},
    {"batch", SCORE, WHOLE, FIELD(batch), 1, MAX_BATCH},
    {"parallel", WORKER, WHOLE, FIELD(parallel), 1, MAX_PARALLEL},
    {"prompt", RECORD, TEXT, FIELD(prompt), .letter = 'p'},
    {"prompt-file", RECORD, TEXT, FIELD(prompt_file), .letter = 'f'},
    {"chat", RECORD, SWITCH, FIELD(chat)},
    {"ids", RECORD, SWITCH, FIELD(ids)},
    {"force", RECORD, SWITCH, FIELD(force)},
    {"tokens", RECORD, WHOLE, FIELD(tokens), 1, MAX_STEPS, 'n'},
    {"temp", RECORD, FRACTION, FIELD(sampling.temperature), 0, (int)MOST_TEMPERATURE},
    {"seed", RECORD, SEED, FIELD(sampling.seed)},
    {"top-k", RECORD, WHOLE, FIELD(sampling.top_k), 0, INT32_MAX},
    {"top-p", RECORD, FRACTION, FIELD(sampling.top_p), 1, 1},
};

static void answer_if_asked(const char *word) {
    const bool help = is_one_of(word, "--help -h");
    if (help || strcmp(word, "--version") == 0) {
        fputs(help ? usage : "lockstep " LS_VERSION "\n", stdout);
        flush_output(help ? "the usage" : "the version");
        exit(EXIT_SUCCESS);
    }
}

static uint64_t number_of(const char *name, const char *value, uint64_t min, uint64_t max) {
    char *end = NULL;
    errno = 0;
    const uint64_t number = strtoull(value, &end, 10);
    if (!isdigit((unsigned char)*value) || *end || errno || number < min || number > max) {
        fail("%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not \"%s\"", name, min, max, value);
    }
    return number;
}

static double fraction_of(const char *name, const char *value, bool may_be_zero, double most) {
    char *end = NULL;
    const double number = strtod(value, &end);
    if (*end || !((may_be_zero && number == 0) || sampler_takes(number, most))) {
        fail("%s takes %sa number from %g to %g, of at most %d digits, not \"%s\"", name, may_be_zero ? "0, or " : "",
             LEAST_FRACTION, most, FRACTION_DIGITS, value);
    }
    return number;
}

/* `name` is the flag as the user spelt it. */
static void take_flag(const struct flag *flag, const char *name, const char *value, struct options *options) {
    void *field = (char *)options + flag->field;
    if (flag->kind > SWITCH && (!*value || strcmp(value, "--") == 0)) {
        fail("%s needs a value", name);
    }
    if (flag->kind == ON_OFF && !is_one_of(value, "on off")) {
        fail("%s takes on or off, not \"%s\"", name, value);
    }
    switch (flag->kind) {
    case ANSWER: answer_if_asked(name); break;
    case SWITCH: *(bool *)field = true; break;
    case TEXT: *(const char **)field = value; break;
    case ON_OFF: *(bool *)field = strcmp(value, "on") == 0; break;
    case WHOLE: *(int *)field = (int)number_of(name, value, flag->least, flag->most); break;
    case SEED: *(uint32_t *)field = (uint32_t)number_of(name, value, 0, UINT32_MAX); break;
    case FRACTION: *(double *)field = fraction_of(name, value, flag->least == 0, flag->most); break;
    }
    if (is_one_of(flag->name, "seed top-k top-p")) {
        options->sampler_flag = flag->name;
    }
    if (is_one_of(flag->name, "cache-type-k cache-type-v flash-attn context family")) {
        options->setting_flag = flag->name;
    }
}

static void take_file(const char *path, struct options *options) {
    const char *command = commands[options->command].name;
    const bool is_input = options->command == COMMAND_SCORE;
    const char **second = is_input ? &options->input : &options->receipt;
    if (!options->model) {
        options->model = path;
    } else if (commands[options->command].most_files == 1) {
        fail("%s takes one model, but got %s and %s", command, options->model, path);
    } else if (*second) {
        fail("%s takes one %s, but got %s and %s", command, is_input ? "input" : "receipt", *second, path);
    } else {
        *second = path;
    }
}

/* getopt_long's codes: for a word that is no flag, and for the first of the flags that have no letter. */
enum { CODE_FILE = 1, CODE_FLAGS = 256 };

static int code_of(const struct flag *flag) {
    return flag->letter ? flag->letter : CODE_FLAGS + (int)(flag - flags);
}

/* getopt_long also takes a name's start, and a letter with its value joined on. Both are refused, because --cpu would
 * pass for --cpu-moe, and llama.cpp's -fa for a prompt file. */
static void take_word(const char *word, int code, struct options *options) {
    const struct flag *flag = flags;
    while (flag < flags + COUNT(flags) && code_of(flag) != (code == ':' ? optopt : code)) {
        flag++;
    }
    char *name = text_of("%.*s", (int)strcspn(word, "="), word);
    const bool is_letter = word[1] != '-';
    if (flag == flags + COUNT(flags) || strcmp(name + 2, is_letter ? "" : flag->name) != 0) {
        fail("%s has no option %s; %s", commands[options->command].name, word,
             options->command == COMMAND_RUN ? "the tool's own flags go after its name" : "see lockstep --help");
    }
    const bool keeps_equals_sign = is_letter && word[2] == '=';
    take_flag(flag, name, code != ':' && optarg ? optarg + keeps_equals_sign : "", options);
    free(name);
}

/* Takes the command's flags and files from the words behind its name. Returns those that are left: for run from
 * the tool on, and otherwise those after "--". */
static char **take_words(char **words, struct options *options) {
    struct option known[COUNT(flags) + 1] = {{0}};
    char letters[2 * COUNT(flags) + 3];
    char *letter = stpcpy(letters, options->command == COMMAND_RUN ? "+:" : "-:");
    for (int i = 0, count = 0; i < COUNT(flags); i++) {
        const struct flag *flag = &flags[i];
        if (flag->commands & 1U << options->command) {
            known[count++] = (struct option){flag->name, flag->kind > SWITCH, NULL, code_of(flag)};
            letter += flag->letter ? sprintf(letter, flag->kind > SWITCH ? "%c:" : "%c", flag->letter) : 0;
        }
    }
    int count = 0;
    while (words[count]) {
        count++;
    }
    optind = 0; /* starts afresh */
    for (int next = 1;; next = optind) {
        const int code = getopt_long(count, words, letters, known, NULL);
        if (code == -1) {
            return words + optind;
        }
        if (code == CODE_FILE) {
            take_file(optarg, options);
        } else {
            take_word(words[next], code, options);
        }
    }
}

static void check_run(const struct options *options) {
    if (!options->tool[0]) {
        fail("run needs a tool, as in: lockstep run -- llama-server -m MODEL.gguf");
    }
    if (options->quick && !options->probe) {
        fail("--quick shortens the probe, so run takes it only with --probe");
    }
}

static void check_files(const struct options *options) {
    const char *command = commands[options->command].name;
    const int least = commands[options->command].least_files;
    if ((least > 0 && !options->model) || (least > 1 && !options->receipt)) {
        fail("%s needs a model%s, as in: lockstep %s %s", command, least > 1 ? " and a receipt" : "", command,
             commands[options->command].files);
    }
}

static void check_expert_cache(const struct options *options) {
    if (options->moe_cache_cpu_share > 0 && !options->moe_cache) {
        fail("--moe-cache-cpu-share has no effect without --moe-cache");
    }
    if (options->moe_cache && !options->cpu_moe && options->gpu_layers < 0) {
        fail("--moe-cache holds experts from host memory; give --cpu-moe or --gpu-layers too");
    }
}

static void check_record(const struct options *options) {
    if (!options->prompt == !options->prompt_file) {
        fail("record needs one prompt: --prompt TEXT or --prompt-file FILE");
    }
    if (options->ids && options->chat) {
        fail("--chat takes a text, so it does not go with --ids");
    }
    if (options->sampler_flag && options->sampling.temperature == 0) {
        fail("--%s has no effect on greedy decoding; give --temp too", options->sampler_flag);
    }
}

struct options options_parse(char **argv) {
    struct options options = {.cache_type_k = "f16",
                              .cache_type_v = "f16",
                              .flash_attention = true,
                              .sampling = {.seed = 1, .top_p = 1},
                              .seed = 1,
                              .tokens = 128,
                              .gpu_layers = -1,
                              .batch = MAX_BATCH};
    if (!argv[0] || !argv[1]) {
        fputs(usage, stderr);
        exit(STATUS_ERROR);
    }
    answer_if_asked(argv[1]);
    while (strcmp(argv[1], commands[options.command].name) != 0) {
        if (++options.command == COUNT(commands)) {
            fail("there is no command \"%s\"; the commands are run, probe, score, record, verify, doctor and tune (see "
                 "lockstep --help)",
                 argv[1]);
        }
    }
    char **rest = take_words(argv + 1, &options);
    if (options.command == COMMAND_RUN) {
        options.tool = rest;
        check_run(&options);
        return options;
    }
    for (; *rest; rest++) {
        take_file(*rest, &options);
    }
    check_files(&options);
    check_expert_cache(&options);
    if (options.mmproj_device && !options.mmproj) {
        fail("--mmproj-device has no effect without --mmproj");
    }
    if (options.command == COMMAND_RECORD) {
        check_record(&options);
    }
    return options;
}
