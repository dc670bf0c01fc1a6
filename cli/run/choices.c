#include "cli/run/choices.h"

#include "cli/common/util.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static const char free_text_flags[] = "-p --prompt -sys --system-prompt -r --reverse-prompt";
/* llama-bench reads no variable. These count only because run turns them into flags. */
static const char bench_variables[] = "LLAMA_ARG_DEVICE LLAMA_ARG_N_GPU_LAYERS LLAMA_ARG_FLASH_ATTN";

static int warning_count;

bool tool_is(const struct tool *tool, const char *names) {
    return tool->name && is_one_of(tool->name, names);
}

bool tool_may_be(const struct tool *tool, const char *names) {
    return is_one_of(tool->name ? tool->name : "llama-server", names);
}

static bool is_flag(const char *word, const char *flags) {
    char flag[64];
    snprintf(flag, sizeof flag, "%s", word);
    /* The host reads --n_gpu_layers as --n-gpu-layers. */
    for (char *c = flag; starts_with(flag, "--") && *c; c++) {
        *c = *c == '_' ? '-' : *c;
    }
    return flags && is_one_of(flag, flags);
}

/* The setting's next flag after this word, or NULL. *value gets what it chooses. */
static char **next_flag(const struct tool *tool, const struct setting *setting, char **after, const char **value) {
    for (char **word = after + 1; *word; word++) {
        const char *next = word[1] ? word[1] : "";
        /* A switch of llama-bench takes a list of 0 and 1, and with no 1 it changes nothing. */
        if (setting->off_flags && tool_is(tool, "llama-bench") && *next == '0' && !strchr(next, '1')) {
            continue;
        }
        if (is_flag(*word, setting->flags) || is_flag(*word, setting->off_flags)) {
            *value = !setting->off_flags ? next : is_flag(*word, setting->flags) ? "on" : "off";
            return word;
        }
        if (word[1] && is_flag(*word, free_text_flags)) {
            word++;
        }
    }
    return NULL;
}

/* How often the setting's flag is given. *value gets what the last one chooses. */
static int read_flags(const struct tool *tool, const struct setting *setting, const char **value) {
    int count = 0;
    for (char **word = tool->words; (word = next_flag(tool, setting, word, value));) {
        count++;
    }
    return count;
}

int tool_count_flag(const struct tool *tool, const struct setting *setting) {
    const char *value = NULL;
    return read_flags(tool, setting, &value);
}

/* LLAMA_ARG_NO_X turns the switch LLAMA_ARG_X off. */
static bool is_off_by_variable(const struct setting *setting) {
    if (!setting->off_flags || !*setting->off_flags) {
        return false;
    }
    char name[64];
    snprintf(name, sizeof name, "LLAMA_ARG_NO_%s", setting->variable + strlen("LLAMA_ARG_"));
    return ls_env_foreign(name);
}

static const char *by_variable(const struct tool *tool, const struct setting *setting) {
    if (!setting->variable || (tool_is(tool, "llama-bench") && !is_one_of(setting->variable, bench_variables))) {
        return NULL;
    }
    return is_off_by_variable(setting) ? "off" : ls_env_foreign(setting->variable);
}

static bool is_key(const char *key, const char *flags) {
    char flag[64];
    snprintf(flag, sizeof flag, "--%s", key);
    return flags && (is_one_of(flag, flags) || is_one_of(flag + 1, flags));
}

/* What the entry chooses for the setting, or NULL if it is about another. */
static const char *by_entry(const struct entry *entry, const struct setting *setting) {
    if (!entry->key) {
        return NULL;
    }
    if (is_key(entry->key, setting->off_flags)) {
        return is_one_of(entry->value, TOOL_ON) ? "off" : "on";
    }
    if (!is_key(entry->key, setting->flags) && !(setting->variable && strcmp(entry->key, setting->variable) == 0)) {
        return NULL;
    }
    return !setting->off_flags ? entry->value : is_one_of(entry->value, TOOL_OFF) ? "off" : "on";
}

static const char *by_preset(const struct tool *tool, const struct setting *setting) {
    const struct preset *const presets[] = {tool->shared, tool->preset};
    const char *value = NULL;
    for (int i = 0; i < COUNT(presets); i++) {
        for (const struct entry *entry = presets[i] ? presets[i]->entries : NULL; entry; entry = entry->next) {
            value = by_entry(entry, setting) ? by_entry(entry, setting) : value;
        }
    }
    return value;
}

const char *tool_chosen(const struct tool *tool, const struct setting *setting) {
    const char *value = by_preset(tool, setting);
    read_flags(tool, setting, &value);
    return value ? value : by_variable(tool, setting);
}

bool tool_is_on(const struct tool *tool, const struct setting *setting) {
    const char *value = tool_chosen(tool, setting);
    return value && is_one_of(value, TOOL_ON);
}

long tool_number(const struct tool *tool, const struct setting *setting, long otherwise) {
    const char *value = tool_chosen(tool, setting);
    return value ? strtol(value, NULL, 10) : otherwise;
}

static char *extended(char *list, const char *value) {
    char *longer = text_of("%s%s%s", list, *list && value ? "," : "", value ? value : "");
    free(list);
    return longer;
}

char *tool_all_chosen(const struct tool *tool, const struct setting *setting) {
    char *list = extended(text_of("%s", ""), by_variable(tool, setting));
    const char *value = NULL;
    for (char **word = tool->words; (word = next_flag(tool, setting, word, &value));) {
        list = extended(list, value);
    }
    return value ? list : extended(list, by_preset(tool, setting));
}

static const char *flags_for(const struct setting *setting, const char *value) {
    return setting->off_flags && is_one_of(value, TOOL_OFF) ? setting->off_flags : setting->flags;
}

static char *first_of(const char *flags) {
    return text_of("%.*s", (int)strcspn(flags, " "), flags);
}

void tool_add_flag(const struct tool *tool, const struct setting *setting, const char *value) {
    char **end = tool->words;
    while (*end) {
        end++;
    }
    end[0] = first_of(flags_for(setting, value));
    end[1] = setting->off_flags ? NULL : text_of("%s", value);
    end[2] = NULL;
}

void tool_set(const struct tool *tool, const struct setting *setting, const char *value) {
    if (tool->preset) {
        const char *flag = first_of(setting->flags);
        preset_add(tool->preset, flag + strspn(flag, "-"), value);
    } else if (setting->variable) {
        setenv(setting->variable, value, 1);
    } else {
        tool_add_flag(tool, setting, value);
    }
}

void tool_drop(const struct tool *tool, const struct setting *setting) {
    const char *value = NULL;
    if (tool->preset) {
        for (struct entry *entry = tool->preset->entries; entry; entry = entry->next) {
            entry->key = by_entry(entry, setting) ? NULL : entry->key;
        }
        return;
    }
    for (char **word; (word = next_flag(tool, setting, tool->words, &value));) {
        char **rest = word + 1 + (!setting->off_flags && word[1]);
        while ((*word++ = *rest++)) {
        }
    }
    if (setting->variable) {
        unsetenv(setting->variable);
    }
}

char *tool_spell(const struct setting *setting, const char *value) {
    const char *flags = flags_for(setting, value);
    if (!*flags) {
        return text_of("%s=%s", setting->variable, value);
    }
    const char *space = strrchr(flags, ' ');
    const char *flag = space ? space + 1 : flags;
    return setting->off_flags ? text_of("%s", flag) : text_of("%s %s", flag, value);
}

void tool_log(const struct tool *tool, enum ls_log_level level, const char *format, ...) {
    /* The section [*] stands for models that do not exist yet. */
    if (tool->preset && strcmp(tool->preset->name, "*") == 0) {
        return;
    }
    char text[LS_LOG_LINE];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args); // NOLINT(clang-analyzer-valist.Uninitialized)
    va_end(args);
    warning_count += level == LS_LOG_WARN;
    ls_log(level, "%s%s%s", tool->preset ? tool->preset->name : "", tool->preset ? ": " : "", text);
}

int tool_warning_count(void) {
    return warning_count;
}
