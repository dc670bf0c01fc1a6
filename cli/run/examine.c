#include "cli/run/examine.h"

#include "cli/common/child.h"
#include "cli/common/util.h"
#include "cli/host/placement.h"
#include "cli/host/session.h"
#include "cli/probe/probe.h"

#include <stdlib.h>
#include <string.h>

struct subject {
    const struct command_line *command;
    const struct options *options;
};

static void open_devices(const struct subject *subject, struct devices *devices) {
    const char *names = subject->options->devices;
    command_open_host(subject->command, subject->options);
    devices_start(strcmp(names, "auto") == 0 ? NULL : strcmp(names, "none") == 0 ? "CPU" : names, devices);
}

/* Making a context shows the plugin every node, and it warns of those that it declines. Decoding then shows any that
 * the host keeps for another reason. */
static int load_and_decode(void *data) {
    const struct subject *subject = data;
    struct devices devices;
    /* A bad value of this knob draws a warning too, so it is replaced only if it hides them. */
    if (!ls_log_enabled(LS_LOG_WARN)) {
        setenv("LOCKSTEP_LOG", "warn", 1);
    }
    open_devices(subject, &devices);
    host_require_models();
    const struct model model = model_load(subject->options, &devices);
    if (session_keeps_cache(&model) && !model.has_encoder) {
        struct placement placement;
        placement_check(&model, &placement);
        for (int i = 0; i < placement.stray_count; i++) {
            fprintf(stderr, "lockstep: warning: %s \"%s\" runs off the device, so logits may depend on the batch.\n",
                    placement.strays[i].op, placement.strays[i].name);
        }
    }
    return STATUS_EQUAL;
}

/* The plugin has a log of its own, so its warnings are known only by what it prints. */
void examine_strictly(const struct command_line *command, const struct tool *tool, const struct options *options) {
    static const char label[] = "lockstep: warning: ";
    struct subject subject = {command, options};
    char *output = NULL;
    const int status = child_call(load_and_decode, &subject, sizeof subject, &output);
    if (status != STATUS_EQUAL) {
        fputs(output, stderr);
        child_report_crash(status);
        tool_log(tool, LS_LOG_WARN, "the ops of %s could not be checked.", options->model);
    }
    for (char *rest = output; rest && status == STATUS_EQUAL;) {
        const char *warning = strstr(strsep(&rest, "\n"), label);
        if (warning) {
            tool_log(tool, LS_LOG_WARN, "%s", warning + strlen(label));
        }
    }
    free(output);
}

static int probe(void *data) {
    const struct subject *subject = data;
    struct devices devices;
    setenv("LOCKSTEP_LOG", "error", 1); /* the tool will repeat what the plugin says */
    open_devices(subject, &devices);
    return probe_model(subject->options, &devices);
}

int examine_by_probe(const struct command_line *command, const struct options *options) {
    struct subject subject = {command, options};
    return child_report_crash(child_call(probe, &subject, sizeof subject, NULL));
}
