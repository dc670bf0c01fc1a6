#include "cli/run/run.h"

#include "cli/common/child.h"
#include "cli/common/util.h"
#include "cli/host/locate.h"
#include "cli/host/model.h"
#include "cli/run/caveats.h"
#include "cli/run/command.h"
#include "cli/run/cures.h"
#include "cli/run/examine.h"
#include "cli/run/router.h"
#include "cli/run/tool.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct run {
    struct options options;
    struct command_line command;
    /* What the check finds. */
    char devices[DEVICE_NAMES_SIZE]; /* the default ones */
    int numerics_version;
    char ggml_version[64];
    char ggml_library[PATH_MAX];
};

static int check(void *data) {
    struct run *run = data;
    /* The tool loads the plugin again and repeats all that it says, so here it gives errors alone.
     * This program's own level was read before the fork and stays as it was. */
    setenv("LOCKSTEP_LOG", "error", 1);
    struct devices devices;
    command_open_host(&run->command, &run->options);
    devices_start(NULL, &devices);
    memcpy(run->devices, devices.names, sizeof run->devices);
    tool_check_models(&run->command.tool);
    void *version = dlsym(RTLD_DEFAULT, "ggml_version");
    Dl_info library;
    if (!version || !dladdr(version, &library)) {
        fail("the host's ggml does not tell its version");
    }
    run->numerics_version = devices.numerics_version;
    snprintf(run->ggml_version, sizeof run->ggml_version, "%s", ((const char *(*)(void))version)());
    snprintf(run->ggml_library, sizeof run->ggml_library, "%s", library.dli_fname);
    return STATUS_EQUAL;
}

static _Noreturn void refuse(const struct run *run, int status, const char *reason) {
    ls_log(LS_LOG_ERROR, "%s was not started%s", run->options.tool[0], reason);
    exit(status);
}

static void check_devices(struct run *run) {
    const bool demands_gpu = run->options.strict && ls_knobs()->device == LS_DEVICE_AUTO;
    if (demands_gpu) {
        setenv("LOCKSTEP_DEVICE", "cuda", 1);
    }
    if (child_report_crash(child_call(check, run, sizeof *run, NULL)) != STATUS_EQUAL) {
        ls_knobs_warn(); /* the tool will not, and a bad knob may be the cause */
        refuse(run, STATUS_ERROR,
               demands_gpu ? ". --strict needs a GPU, unless LOCKSTEP_DEVICE=reference is set." : "");
    }
}

static void export_plugin(const struct run *run) {
    char plugin[PATH_MAX];
    char earlier[PATH_MAX];
    const char *inherited = ls_env_foreign("GGML_BACKEND_PATH");
    locate_plugin(&run->options, plugin);
    if (inherited && !(realpath(inherited, earlier) && strcmp(earlier, plugin) == 0)) {
        tool_log(&run->command.tool, LS_LOG_WARN, "GGML_BACKEND_PATH holds one library, so %s replaces %s", plugin,
                 inherited);
    }
    setenv("GGML_BACKEND_PATH", plugin, 1);
}

/* Gives a tool, or a model of a router, its cures, its warnings and its tags. */
static void prepare(const struct run *run, const struct tool *tool, struct source model) {
    const struct launch launch = {.tool = tool,
                                  .ggml_version = run->ggml_version,
                                  .model = traits_of(model, run->ggml_library),
                                  .draft = traits_of(source_of_draft(tool), run->ggml_library)};
    cures_apply(&launch);
    caveats_warn(tool, run->options.strict);
    caveats_warn_of_encoder(tool, run->ggml_library, run->ggml_version, run->options.strict);
    if (launch.model.graph_warning) {
        tool_log(tool, LS_LOG_WARN, "%s", launch.model.graph_warning);
    }
    char *chosen = tool_chosen_devices(tool);
    if (!tool_warn_of_foreign_device(tool, chosen, run->devices) && run->numerics_version) {
        tool_add_tags(tool, run->numerics_version);
    }
    if (tool->preset) {
        tool_apply_defaults(tool, chosen ? chosen : run->devices);
    }
}

static void stop_if_warned(const struct run *run) {
    if (run->options.strict && tool_warning_count() > 0) {
        refuse(run, STATUS_ERROR, ", because --strict allows no warning");
    }
}

static void examine(const struct run *run, const struct tool *tool) {
    struct options options = run->options;
    if (!options.strict && !options.probe) {
        return;
    }
    stop_if_warned(run);
    tool_describe(tool, &options);
    options.devices = options.devices ? options.devices : run->devices;
    model_check_files(&options);
    /* The checks take LongRoPE's long factors unless they are given a context. */
    const struct traits traits = traits_of(source_of_model(tool), run->ggml_library);
    const long context = tool_number(tool, &(struct setting){TOOL_CONTEXT}, 0);
    if (traits.has_longrope && context > 0 && context <= traits.original_context) {
        options.context = (int)context;
    }
    if (options.strict) {
        examine_strictly(&run->command, tool, &options);
        stop_if_warned(run);
    }
    const int status = options.probe ? examine_by_probe(&run->command, &options) : STATUS_EQUAL;
    if (status != STATUS_EQUAL) {
        refuse(run, status, status == STATUS_DIFFERENT ? ", because the probe found a mismatch" : "");
    }
}

static void prepare_router(const struct run *run) {
    const struct tool *tool = &run->command.tool;
    const struct router router = router_read(tool, run->command.program);
    caveats_warn(tool, run->options.strict);
    prepare(run, &router.any_model, (struct source){.kind = SOURCE_REMOTE});
    for (int i = 0; i < router.count; i++) {
        prepare(run, &router.models[i], source_of_model(&router.models[i]));
        cures_undo_inherited(&router.models[i], &router.any_model);
    }
    for (int i = 0; i < router.count; i++) {
        examine(run, &router.models[i]);
    }
    if (router.count == 0) {
        tool_warn_of_foreign_device(tool, run->options.devices, run->devices);
        examine(run, tool);
    }
    router_hand_over(&router, tool);
}

static void prepare_tool(const struct run *run) {
    const struct tool *tool = &run->command.tool;
    struct source model = source_of_model(tool);
    const bool is_visible = run->command.program && tool->name;
    /* To a script or a wrapper -m may mean anything, as it does to Python. */
    const bool has_model = model.kind != SOURCE_NONE && (tool->name || !model.path || access(model.path, F_OK) == 0);
    if (!has_model && tool_may_be(tool, "llama-server") && (is_visible || router_has_models(tool))) {
        prepare_router(run);
        return;
    }
    prepare(run, tool, has_model || is_visible ? model : (struct source){.kind = SOURCE_REMOTE});
    examine(run, tool);
}

int run_tool(const struct options *options) {
    ls_knobs();
    struct run run = {.options = *options, .command = command_read(options)};
    const char *chosen = tool_chosen_devices(&run.command.tool);
    run.options.devices = chosen;
    check_devices(&run);
    export_plugin(&run);
    host_disable_vulkan(chosen);
    tool_keep_encoder_exact(&run.command.tool, chosen ? chosen : run.devices);
    prepare_tool(&run);
    tool_apply_defaults(&run.command.tool, chosen ? chosen : run.devices);
    execv(run.command.path, run.command.words);
    fail("cannot run %s: %s", run.command.path, strerror(errno));
}
