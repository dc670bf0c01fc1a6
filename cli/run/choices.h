/* A tool's settings, wherever llama.cpp takes them from: a flag wins over a router's preset, and that over a
 * variable. */
#ifndef LS_CLI_CHOICES_H
#define LS_CLI_CHOICES_H

#include "cli/run/preset.h"
#include "env/log.h"

#define TOOL_OFF "off disabled false 0"
#define TOOL_ON "on enabled true 1"

/* A setting of llama.cpp's tools. Spellings are separated by spaces. */
struct setting {
    const char *flags; /* every spelling; the first is the one given to a tool, and the last the one in messages */
    const char *variable;
    const char *off_flags; /* NULL if the flags take a value; else it is a switch, and these turn it off */
};

/* The members of the settings that several files look at. */
#define TOOL_CACHE_OFFLOAD "-kvo --kv-offload", "LLAMA_ARG_KV_OFFLOAD", "-nkvo --no-kv-offload"
#define TOOL_MODEL_FILE "-m --model", "LLAMA_ARG_MODEL", NULL
#define TOOL_REPOSITORY "-hf -hfr --hf-repo", "LLAMA_ARG_HF_REPO", NULL
#define TOOL_DRAFT_FILE "-md --spec-draft-model --model-draft", "LLAMA_ARG_SPEC_DRAFT_MODEL", NULL
#define TOOL_DRAFT_REPOSITORY "-hfd -hfrd --spec-draft-hf --hf-repo-draft", "LLAMA_ARG_SPEC_DRAFT_HF_REPO", NULL
#define TOOL_DRAFT_TYPES "--spec-type", "LLAMA_ARG_SPEC_TYPE", NULL
#define TOOL_DRAFT_DEFAULT "--spec-default", NULL, ""
#define TOOL_ENCODER_OFFLOAD "--mmproj-offload", "LLAMA_ARG_MMPROJ_OFFLOAD", "--no-mmproj-offload"
#define TOOL_ENCODER_DEVICE "-mmdev --mmproj-device", "MTMD_BACKEND_DEVICE", NULL
#define TOOL_CONTEXT "-c --ctx-size", "LLAMA_ARG_CTX_SIZE", NULL
#define TOOL_FIT "-fit --fit", "LLAMA_ARG_FIT", NULL
#define TOOL_TAGS "--tags", "LLAMA_ARG_TAGS", NULL
#define TOOL_FIM_FLAGS                                                                                                 \
    "--fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec "                          \
    "--fim-qwen-14b-spec --fim-qwen-30b-default"

/* A program that run starts, or a model that a router will start. */
struct tool {
    const char *name;      /* llama.cpp's name for it, or NULL if it is none that run knows */
    char **words;          /* from the tool's own name on, ending in NULL, with room for those that run adds */
    struct preset *preset; /* of a routed model, or NULL */
    struct preset *shared; /* the section [*] beneath that, or NULL */
};

enum { MOST_ADDED_WORDS = 6 };

/* Whether the tool has one of the space-separated names. An unknown one may be llama-server or start it. */
bool tool_is(const struct tool *tool, const char *names);
bool tool_may_be(const struct tool *tool, const char *names);

/* What is chosen, or NULL. A switch's flags give "on" and "off". */
const char *tool_chosen(const struct tool *tool, const struct setting *setting);
bool tool_is_on(const struct tool *tool, const struct setting *setting);
long tool_number(const struct tool *tool, const struct setting *setting, long otherwise);

/* For a setting whose values add up: all of them, separated by commas, or "". The caller frees the text. */
char *tool_all_chosen(const struct tool *tool, const struct setting *setting);

/* How often the setting's flag is given. */
int tool_count_flag(const struct tool *tool, const struct setting *setting);

/* Chooses in the model's preset, else by the setting's variable, else by a flag. The value must outlive the tool. */
void tool_set(const struct tool *tool, const struct setting *setting, const char *value);
void tool_add_flag(const struct tool *tool, const struct setting *setting, const char *value);

/* Takes the setting out of the model's own preset, or else out of the flags and the environment. */
void tool_drop(const struct tool *tool, const struct setting *setting);

/* The flag, or else the variable, that makes this choice, with its value, for a message. The caller frees the text. */
char *tool_spell(const struct setting *setting, const char *value);

/* Logs a line, after the name of a routed model. Warnings are counted, whether or not the log shows them. */
void tool_log(const struct tool *tool, enum ls_log_level level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
int tool_warning_count(void);

#endif
