#include "env/knobs.h"

#include <ctype.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define PREFIX "LOCKSTEP_"
#define FIELD(name) offsetof(struct ls_knobs, name)

enum { LIST_SIZE = 1024 };
enum { QUOTED = 64 }; /* of the user's text, so that the rest of a warning fits its line */

/* tools/knob_page.c makes the tables of docs/reference/knobs.md from these rows. */
static const struct ls_knob table[] = {
    {.names = {PREFIX "BATCH_INVARIANT", "GGML_CUDA_BATCH_INVARIANT", "BATCH_INVARIANT"},
     .kind = LS_KNOB_BOOLEAN,
     .field = FIELD(batch_invariant),
     .fallback = 1,
     .help = "keep a token's bits independent of its batch",
     .more = "Off gives a GPU [faster attention](../guide/guarantee.md#turning-it-off) whose bits depend on the batch, "
             "and draws a warning."},
    {.names = {PREFIX "DEVICE"},
     .kind = LS_KNOB_CHOICE,
     .field = FIELD(device),
     .choices = {"auto", "cuda", "reference"},
     .help = "which devices the plugin offers",
     .more =
         "`auto` takes the GPUs, or the reference device, on the CPU, when there is none. With `cuda`, having no GPU "
         "is an error."},
    {.names = {PREFIX "LOGICAL_DEVICES"},
     .kind = LS_KNOB_INTEGER,
     .field = FIELD(logical_devices),
     .fallback = 1,
     .max = 16,
     .help = "how many times each device is offered",
     .more =
         "It is for trying a [layer split](../guide/guarantee.md#more-than-one-device) on one card. 0 counts as 1, and "
         "there are at most 16 in all. Each reports the whole card's memory.",
     .for_testing = true},
    {.names = {PREFIX "LOG"},
     .kind = LS_KNOB_CHOICE,
     .field = FIELD(log),
     .choices = {"error", "warn", "info", "plan"},
     .fallback = LS_LOG_INFO,
     .help = "how much goes to stderr",
     .more = "`plan` adds each node's shapes, kernel and scratch."},
    {.names = {PREFIX "GRAPHS"},
     .kind = LS_KNOB_BOOLEAN,
     .field = FIELD(graphs),
     .fallback = 1,
     .help = "replay repeated work as a CUDA graph",
     .for_testing = true},
    {.names = {PREFIX "FUSION"},
     .kind = LS_KNOB_BOOLEAN,
     .field = FIELD(fusion),
     .fallback = 1,
     .help = "run neighbouring nodes as one kernel",
     .for_testing = true},
    {.names = {PREFIX "OVERLAP"},
     .kind = LS_KNOB_BOOLEAN,
     .field = FIELD(pdl),
     .fallback = 1,
     .help = "start a kernel while the one before it drains (PDL)",
     .for_testing = true},
    {.names = {PREFIX "STREAM_FROM"},
     .kind = LS_KNOB_INTEGER,
     .field = FIELD(stream_from),
     .max = 1 << 20,
     .help = "narrowest batch for which weights in host memory are copied to the GPU, 0 to let the plugin choose",
     .more = "Narrower batches are computed on the CPU, and the bits are the same. For experts it counts the tokens "
             "that each gets on average. The plugin chooses [12](../guide/guarantee.md#models-larger-than-the-card)."},
    {.names = {PREFIX "PTQ1_MMVQ_MAX", "GGML_CUDA_PTQ1_MMVQ_MAX", "PTQ1_MMVQ_MAX"},
     .kind = LS_KNOB_LIMIT,
     .field = FIELD(ptq1_mmvq_max),
     .fallback = 8,
     .max = 8,
     .help = "widest batch that PTQ1_0 sends to the GEMV",
     .more = "Wider ones go to the GEMM, and with 0 all do. The default is 8 because the GEMV measured faster at every "
             "width up to 8."},
    {.names = {PREFIX "EXPERTS"},
     .kind = LS_KNOB_CHOICE,
     .field = FIELD(experts),
     .choices = {"auto", "sorted", "unsorted"},
     .help = "whether tokens are sorted by expert before a product",
     .for_testing = true},
    {.names = {PREFIX "TILES"},
     .kind = LS_KNOB_CHOICE,
     .field = FIELD(tiles),
     .choices = {"auto", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "sm_121"},
     .help = "which architecture's tile table is used",
     .more = "It brings that card's instructions and shared memory, and no PDL before sm_90. One that the GPU cannot "
             "run is ignored, with a warning.",
     .for_testing = true},
    {.names = {PREFIX "TUNING"},
     .kind = LS_KNOB_BOOLEAN,
     .field = FIELD(tuning),
     .fallback = 1,
     .help = "use the tiles that lockstep tune chose for the card",
     .more = "Off, [its file](../guide/tuning.md) is not read. The bits are the same."},
    {.names = {PREFIX "GUARD"},
     .kind = LS_KNOB_CHOICE,
     .field = FIELD(guard),
     .choices = {"off", "after", "before", "exact", "nan"},
     .help = "how memory is laid out to expose stray reads and writes",
     .more = "See [memory guards](../internals/testing.md#memory-guards).",
     .for_testing = true},
    {.names = {PREFIX "THREADS"},
     .kind = LS_KNOB_INTEGER,
     .field = FIELD(threads),
     .max = 256,
     .help = "threads of the kernels on the CPU, 0 to follow the host's thread count"},
    {.names = {PREFIX "SIMD"},
     .kind = LS_KNOB_CHOICE,
     .field = FIELD(simd),
     .choices = {"auto", "baseline", "avx2", "avx512"},
     .help = "widest instruction set that the CPU's kernels may use",
     .more =
         "`baseline` runs the plain reference, which is slow. `avx512` needs VNNI. On 64-bit Arm, every other value "
         "means NEON.",
     .for_testing = true},
    {.names = {PREFIX "HOST"},
     .kind = LS_KNOB_PATH,
     .field = FIELD(host),
     .help = "the llama.cpp installation that the lockstep command uses",
     .more = "The scripts use it too. [The search](command.md#finding-the-plugin-and-llamacpp) says what is tried "
             "without it."},
};
enum { KNOB_COUNT = sizeof table / sizeof table[0] };

static struct ls_knobs knobs;

const char *ls_env_foreign(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* Copies the text without the white space around it. False when nothing is left. */
static bool trim(const char *text, char value[LS_KNOB_VALUE]) {
    if (!text) {
        return false;
    }
    while (isspace((unsigned char)*text)) {
        text++;
    }
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1])) {
        length--;
    }
    snprintf(value, LS_KNOB_VALUE, "%.*s", (int)length, text);
    return length > 0;
}

static bool read_trimmed(const char *name, char value[LS_KNOB_VALUE]) {
    return name && trim(ls_env_foreign(name), value);
}

static int find_word(const char *const *words, int count, const char *value) {
    for (int i = 0; i < count && words[i]; i++) {
        if (strcasecmp(words[i], value) == 0) {
            return i;
        }
    }
    return -1;
}

/* The value's meaning, or -1 when the knob does not allow it. */
static int parse(const struct ls_knob *knob, const char *value) {
    static const char *const booleans[] = {"0", "1", "off", "on", "false", "true", "no", "yes"};
    if (knob->kind == LS_KNOB_BOOLEAN) {
        const int index = find_word(booleans, sizeof booleans / sizeof booleans[0], value);
        return index < 0 ? -1 : index % 2;
    }
    if (knob->kind == LS_KNOB_CHOICE) {
        return find_word(knob->choices, LS_KNOB_CHOICES, value);
    }
    char *end = NULL;
    const long number = strtol(value, &end, 10);
    const long clamped = number < 0 ? 0 : number > knob->max ? knob->max : number;
    return *end == '\0' && (number == clamped || knob->kind == LS_KNOB_LIMIT) ? (int)clamped : -1;
}

/* What is wrong with the value, or NULL. */
static const char *fault_of(const struct ls_knob *knob, const char *value) {
    const int meaning = parse(knob, value);
    if (meaning < 0) {
        return "not valid";
    }
    return knob->kind == LS_KNOB_LIMIT && meaning != strtol(value, NULL, 10) ? "out of range" : NULL;
}

static int *number_of(const struct ls_knob *knob) {
    return (int *)((char *)&knobs + knob->field);
}

static void load(void) {
    char value[LS_KNOB_VALUE];
    for (const struct ls_knob *knob = table; knob < table + KNOB_COUNT; knob++) {
        if (knob->kind == LS_KNOB_PATH) {
            *(const char **)((char *)&knobs + knob->field) = read_trimmed(knob->names[0], value) ? strdup(value) : NULL;
            continue;
        }
        int parsed = -1;
        for (int i = 0; i < LS_KNOB_NAMES && parsed < 0; i++) {
            parsed = read_trimmed(knob->names[i], value) ? parse(knob, value) : -1;
        }
        *number_of(knob) = parsed < 0 ? knob->fallback : parsed;
    }
}

const struct ls_knobs *ls_knobs(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return &knobs;
}

static void append(char *list, size_t size, const char *word) {
    const size_t used = strlen(list);
    snprintf(list + used, size - used, "%s%s", used ? ", " : "", word);
}

bool ls_knob_in_force(int index, struct ls_knob_setting *setting) {
    if (index >= KNOB_COUNT) {
        return false;
    }
    const struct ls_knob *knob = &table[index];
    const char *field = (const char *)ls_knobs() + knob->field;
    const char *path = knob->kind == LS_KNOB_PATH ? *(const char *const *)field : NULL;
    const int number = knob->kind == LS_KNOB_PATH ? 0 : *number_of(knob);
    const char *word = knob->kind == LS_KNOB_BOOLEAN  ? (number ? "on" : "off")
                       : knob->kind == LS_KNOB_CHOICE ? knob->choices[number]
                                                      : path;
    *setting = (struct ls_knob_setting){.knob = knob, .is_default = !path && number == knob->fallback};
    if (word) {
        snprintf(setting->value, sizeof setting->value, "%s", word);
    } else if (knob->kind != LS_KNOB_PATH) {
        snprintf(setting->value, sizeof setting->value, "%d", number);
    }
    return true;
}

static void warn_bad_value(ls_logger *say, const struct ls_knob *knob, const char *name, const char *value,
                           const char *fault) {
    char allowed[LIST_SIZE] = "";
    struct ls_knob_setting used;
    ls_knob_in_force((int)(knob - table), &used);
    if (knob->kind == LS_KNOB_BOOLEAN) {
        append(allowed, sizeof allowed, "1/0, on/off, true/false, yes/no");
    } else if (knob->kind == LS_KNOB_CHOICE) {
        for (int i = 0; i < LS_KNOB_CHOICES && knob->choices[i]; i++) {
            append(allowed, sizeof allowed, knob->choices[i]);
        }
    } else {
        snprintf(allowed, sizeof allowed, "0 to %d", knob->max);
    }
    say(LS_LOG_WARN, "%s=\"%.*s\" is %s (%s). Allowed: %s. Using %s.", name, QUOTED, value, fault, knob->help, allowed,
        used.value);
}

static void warn_if_unknown(ls_logger *say, const char *assignment) {
    const size_t length = strcspn(assignment, "=");
    char value[LS_KNOB_VALUE];
    char known[LIST_SIZE] = "";
    for (const struct ls_knob *knob = table; knob < table + KNOB_COUNT; knob++) {
        if (strlen(knob->names[0]) == length && strncmp(knob->names[0], assignment, length) == 0) {
            return;
        }
        append(known, sizeof known, knob->names[0]);
    }
    if (assignment[length] && trim(assignment + length + 1, value)) {
        say(LS_LOG_WARN, "%.*s is not a knob and is ignored. Allowed: %s.", (int)(length < QUOTED ? length : QUOTED),
            assignment, known);
    }
}

void ls_knobs_check(ls_logger *say) {
    char value[LS_KNOB_VALUE];
    ls_knobs();
    for (const struct ls_knob *knob = table; knob < table + KNOB_COUNT; knob++) {
        for (int i = 0; i < LS_KNOB_NAMES && knob->kind != LS_KNOB_PATH; i++) {
            const char *fault = read_trimmed(knob->names[i], value) ? fault_of(knob, value) : NULL;
            if (fault) {
                warn_bad_value(say, knob, knob->names[i], value, fault);
            }
        }
    }
    for (char **entry = environ; entry && *entry; entry++) {
        if (strncmp(*entry, PREFIX, strlen(PREFIX)) == 0) {
            warn_if_unknown(say, *entry);
        }
    }
    if (!knobs.batch_invariant) {
        say(LS_LOG_WARN,
            "BATCH_INVARIANT is off, so on a GPU logits depend on the batch and are outside the guarantee.");
    }
}
