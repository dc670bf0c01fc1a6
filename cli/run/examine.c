#include "cli/run/examine.h"

#include "cli/common/child.h"
#include "cli/common/util.h"
#include "cli/host/placement.h"
#include "cli/host/session.h"
#include "cli/probe/probe.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct subject {
    const struct command_line *command;
    const struct options *options;
};

static void open_devices(const struct subject *subject, struct devices *devices) {
    const char *names = subject->options->devices;
    command_open_host(subject->command, subject->options);
    devices_start(strcmp(names, "auto") == 0 ? NULL : strcmp(names, "none") == 0 ? "CPU" : names, devices);
}

/* A model in several files is named by the first, as in "model-00001-of-00003.gguf". */
static size_t bytes_of_model(const char *path) {
    static const char first[] = "-00001-of-";
    const char *suffix = strstr(path, first);
    const long files = suffix ? strtol(suffix + strlen(first), NULL, 10) : 1;
    size_t bytes = 0;
    for (long i = 1; i <= files; i++) {
        char *name = suffix ? text_of("%.*s-%05ld-of-%s", (int)(suffix - path), path, i, suffix + strlen(first))
                            : text_of("%s", path);
        struct stat status;
        bytes += stat(name, &status) == 0 ? (size_t)status.st_size : 0;
        free(name);
    }
    return bytes;
}

/* The tool fits a model that is too large for the devices. The checks leave all its layers in host memory instead,
 * which gives the same bits. */
static struct options fitted(const struct options *options, const struct devices *devices) {
    enum { RESERVE_MIB = 1024 }; /* what llama.cpp leaves free on each device */
    size_t room = 0;
    for (int i = 0; i < devices->count; i++) {
        size_t available = 0;
        size_t total = 0;
        ls_llama.ggml_backend_dev_memory(devices->list[i], &available, &total);
        room += available >> 20 > RESERVE_MIB ? available - ((size_t)RESERVE_MIB << 20) : 0;
    }
    struct options placed = *options;
    if (options->gpu_layers < 0 && !devices->is_cpu && bytes_of_model(options->model) > room) {
        placed.gpu_layers = 0;
    }
    return placed;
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
    const struct options options = fitted(subject->options, &devices);
    const struct model model = model_load(&options, &devices);
    if (session_keeps_cache(&model) && !model.has_encoder) {
        struct placement placement;
        struct medium media[MEDIUM_KINDS];
        placement_check(&model, &placement);
        if (options.mmproj) {
            placement_check_encoder(&model, &placement, media);
        }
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
    const struct options options = fitted(subject->options, &devices);
    return probe_model(&options, &devices);
}

int examine_by_probe(const struct command_line *command, const struct options *options) {
    struct subject subject = {command, options};
    return child_report_crash(child_call(probe, &subject, sizeof subject, NULL));
}
