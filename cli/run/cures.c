#include "cli/run/cures.h"

#include "cli/common/util.h"

#include <stdlib.h>
#include <string.h>

static bool is_same_choice(const struct setting *setting, const char *one, const char *other) {
    return setting->off_flags ? is_one_of(one, TOOL_ON) == is_one_of(other, TOOL_ON) : strcmp(one, other) == 0;
}

/* The end of the line, where the fault applies only to a model that run had to assume. */
static const char *doubt_of(const struct fault *fault, const struct launch *launch) {
    struct launch known = *launch;
    known.model = launch->model.is_assumed ? (struct traits){0} : launch->model;
    return fault->applies(&known) ? "" : " The model may be of that kind: run has no file of it to read.";
}

static void cure_by_setting(const struct fault *fault, const struct launch *launch) {
    const char *value = fault->value ? fault->value : fault->value_for(launch);
    const char *chosen = tool_chosen(launch->tool, fault->setting);
    const char *doubt = doubt_of(fault, launch);
    char *cure = tool_spell(fault->setting, value);
    if (!chosen) {
        tool_set(launch->tool, fault->setting, value);
        tool_log(launch->tool, LS_LOG_INFO, "%s is set, because llama.cpp %s.%s%s%s", cure, fault->what,
                 fault->advice ? " " : "", fault->advice ? fault->advice : "", doubt);
    } else if (!is_same_choice(fault->setting, chosen, value)) {
        char *own = tool_spell(fault->setting, chosen);
        tool_log(launch->tool, LS_LOG_WARN, "with your %s, llama.cpp %s. Use %s.%s", own, fault->what, cure, doubt);
        free(own);
    }
    free(cure);
}

static void end_feature(const struct fault *fault, const struct launch *launch) {
    const struct feature *feature = fault->ends;
    tool_log(launch->tool, LS_LOG_WARN, "%s, because llama.cpp %s. %s%s", feature->is_off, fault->what, fault->advice,
             doubt_of(fault, launch));
    for (int i = 0; i < COUNT(feature->settings) && feature->settings[i].flags; i++) {
        tool_drop(launch->tool, &feature->settings[i]);
    }
}

void cures_apply(const struct launch *launch) {
    for (const struct fault *fault = faults; fault->tools; fault++) {
        const bool is_sound = fault->sound_in && is_one_of(launch->ggml_version, fault->sound_in);
        if (is_sound || !tool_may_be(launch->tool, fault->tools) || !fault->applies(launch)) {
            continue;
        }
        if (fault->setting) {
            cure_by_setting(fault, launch);
        } else if (fault->ends) {
            end_feature(fault, launch);
        } else if (fault->refuses) {
            tool_log(launch->tool, LS_LOG_ERROR, "llama.cpp %s. %s", fault->what, fault->advice);
            fail("%s was not started", launch->tool->words[0]);
        } else {
            tool_log(launch->tool, LS_LOG_WARN, "llama.cpp %s. %s%s", fault->what, fault->advice,
                     doubt_of(fault, launch));
        }
    }
}

/* A cure with a value and no usual one stays. It does nothing to a model without the fault. */
void cures_undo_inherited(const struct tool *tool, const struct tool *any_model) {
    for (const struct fault *fault = faults; fault->tools; fault++) {
        const struct setting *setting = fault->setting;
        if (!setting || tool_chosen(tool, setting) || !tool_chosen(any_model, setting)) {
            continue;
        }
        if (setting->off_flags) {
            tool_set(tool, setting, tool_is_on(any_model, setting) ? "off" : "on");
        } else if (fault->usual) {
            tool_set(tool, setting, fault->usual);
        }
    }
}
