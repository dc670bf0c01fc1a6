/* Each check runs in a child, so that none that fails or crashes ends the others. The doctor prints what it says,
 * and counts its warnings and errors, the plugin's among them, as problems. */
#include "cli/doctor/doctor.h"

#include "cli/common/child.h"
#include "cli/common/util.h"
#include "cli/doctor/nvml.h"
#include "cli/host/locate.h"
#include "cli/host/placement.h"
#include "cli/host/session.h"
#include "compat/llama/abi.h"
#include "env/log.h"
#include "include/lockstep.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PROBLEM "lockstep: warning: "
/* A machine may well have no GPU. check_devices tells of one that the driver has and the plugin does not use. */
#define NO_GPU PROBLEM "no GPU can be used"

static void check_knobs(const struct options *options) {
    static const char *const foreign[] = {"CUDA_VISIBLE_DEVICES=", "GGML_BACKEND_PATH=", "LLAMA_ARG_DEVICE="};
    struct ls_knob_setting setting;
    (void)options;
    for (int i = 0; ls_knob_in_force(i, &setting); i++) {
        printf("%s=%s%s\n", setting.knob->names[0], setting.value, setting.is_default ? "" : " (not the default)");
    }
    for (char **entry = environ; *entry; entry++) { /* an empty value counts: it hides every GPU */
        for (int i = 0; i < COUNT(foreign); i++) {
            if (starts_with(*entry, foreign[i])) {
                puts(*entry);
            }
        }
    }
    ls_knobs_warn();
}

/* This is a check of its own because the list must show the user's log level, which may silence warnings. */
static void check_values(const struct options *options) {
    (void)options;
    ls_knobs_warn();
}

static void check_driver(const struct options *options) {
    (void)options;
    const struct nvidia_driver driver = nvml_ask();
    if (driver.error) {
        fail("the NVIDIA driver does not answer: %s", driver.error);
    }
    if (*driver.version) {
        printf("NVIDIA %s, for CUDA up to %d.%d; GPUs: %u\n", driver.version, driver.cuda / 1000,
               driver.cuda % 1000 / 10, driver.gpus);
    } else {
        puts("none found. If this machine has an NVIDIA GPU, install its driver, or pass the GPU to the container.");
    }
}

static void open_without_plugin(const struct options *options) {
    host_open(&(struct options){.command = options->command, .host = options->host, .devices = "CPU"});
}

static void check_host(const struct options *options) {
    char path[PATH_MAX];
    locate_library(options, path);
    puts(path);
    open_without_plugin(options);
    printf("ggml %s\n", ls_llama.ggml_version());
}

static void check_calls(const struct options *options) {
    open_without_plugin(options);
    host_require_models();
    puts("probe, score, record and verify can use this llama.cpp");
}

static void check_plugin(const struct options *options) {
    char path[PATH_MAX];
    locate_plugin(options, path);
    puts(path);
}

static void print_tuning(void *device) {
    const lockstep_device_tuning_t tuning = (lockstep_device_tuning_t)ls_llama.ggml_backend_reg_get_proc_address(
        ls_llama.ggml_backend_dev_backend_reg(device), "lockstep_device_tuning");
    if (tuning) {
        printf("  tuning: %s\n", tuning(device));
    }
}

static void check_devices(const struct options *options) {
    struct devices devices;
    host_open(options);
    devices_start(NULL, &devices);
    for (int i = 0; i < devices.count; i++) {
        void *device = devices.list[i];
        size_t available = 0;
        size_t total = 0;
        ls_llama.ggml_backend_dev_memory(device, &available, &total);
        printf("%s: %s, %zu of %zu MiB free\n", ls_llama.ggml_backend_dev_name(device),
               ls_llama.ggml_backend_dev_description(device), available >> 20, total >> 20);
        if (!host_self_check(device)) {
            fail("the plugin is not Lockstep's, or is older than this command");
        }
        printf("  numerics version %d\n  self-check: %s\n", devices.numerics_version, host_self_check(device));
        print_tuning(device);
    }
    const unsigned gpus = ls_knobs()->device == LS_DEVICE_AUTO ? nvml_ask().gpus : 0;
    if (gpus > 0 && starts_with(ls_llama.ggml_backend_dev_description(devices.list[0]), "Lockstep reference")) {
        puts(PROBLEM "the driver has a GPU, but the plugin uses none");
    }
}

static void check_model(const struct options *options) {
    struct devices devices;
    puts(options->model);
    model_check_files(options);
    setenv("LOCKSTEP_LOG", "warn", 1);
    host_open(options);
    devices_start(NULL, &devices);
    host_require_models();
    const struct model model = model_load(options, &devices);
    if (model.has_encoder || !session_keeps_cache(&model)) {
        printf("it loads on %s. It %s, so where its nodes run is not checked.\n", devices.names,
               model.has_encoder ? "has an encoder" : "keeps no cache");
    } else if (!placement_warn(&model)) {
        printf("every node but the input embedding runs on %s\n", devices.names);
    }
}

static const char correct_it[] = "Correct the variable, or unset it to get the default.";

enum { KNOBS, VALUES, DRIVER, HOST, CALLS, PLUGIN, DEVICES, MODEL, CHECK_COUNT };

static const struct check {
    const char *title;
    void (*work)(const struct options *options);
    unsigned needs; /* a bit for each check that must not have failed */
    const char *remedy;
} checks[CHECK_COUNT] = {
    [KNOBS] = {"knobs", check_knobs, 0, correct_it},
    [VALUES] = {"", check_values, 0, correct_it},
    [DRIVER] = {"driver", check_driver, 0,
                "See whether nvidia-smi works. After an update of the driver, restart the machine."},
    [HOST] = {"host", check_host, 0,
              "Install llama.cpp with shared libraries, as by `CONDA_OVERRIDE_CUDA= micromamba create -p PREFIX "
              "-c conda-forge llama.cpp=" LS_LLAMA_TESTED_BUILD "`, and set LOCKSTEP_HOST=PREFIX."},
    [CALLS] = {"commands", check_calls, 1 << HOST,
               "Give those commands a tested llama.cpp with --host. lockstep run does not need one."},
    [PLUGIN] = {"plugin", check_plugin, 0,
                "Keep the command and the plugin where the build or the archive put them, or give --plugin PATH."},
    [DEVICES] = {"devices", check_devices, 1 << HOST | 1 << PLUGIN,
                 "The lines above give the cause. A GPU needs a plugin built with nvcc for its architecture, a driver "
                 "as new as that CUDA, free memory, and CUDA_VISIBLE_DEVICES unset or naming it. A llama.cpp that the "
                 "plugin refuses needs a newer Lockstep. LOCKSTEP_DEVICE=reference works with no GPU. A GPU that "
                 "fails its self-check is refused: try another driver, and test the card."},
    [MODEL] = {"model", check_model, 1 << CALLS | 1 << DEVICES,
               "Fetch a missing or damaged file again. For an op that runs off the device, lockstep probe shows "
               "whether the logits depend on the batch."},
};

struct job {
    const struct check *check;
    const struct options *options;
};

static int run_check(void *data) {
    const struct job *job = data;
    setvbuf(stdout, NULL, _IONBF, 0); /* keeps its lines in order with those on stderr, and through a crash */
    job->check->work(job->options);
    return 0;
}

/* Prints the lines that no earlier check gave, and returns the number of problems among them. */
static int relay(const char *title, char *said, char **told) {
    int problems = 0;
    for (char *rest = said, *line; (line = strsep(&rest, "\n")) && (*line || rest);) {
        const bool is_problem =
            (starts_with(line, PROBLEM) && !starts_with(line, NO_GPU)) || starts_with(line, "lockstep: error: ");
        const bool is_logged = starts_with(line, "lockstep: ");
        if (is_logged && strstr(*told, line)) {
            continue;
        }
        char *longer = text_of("%s%s\n", *told, line);
        free(*told);
        *told = longer;
        line += is_logged ? strlen("lockstep: ") : 0;
        printf("%-9s %s%s\n", title, is_problem ? "PROBLEM" : "", is_problem ? strchr(line, ':') : line);
        problems += is_problem;
        title = "";
    }
    return problems;
}

int doctor_examine(const struct options *options) {
    char *told = text_of("%s", "");
    unsigned failed = 0;
    int problems = 0;
    puts("lockstep  " LS_VERSION);
    for (int i = 0; i < (options->model ? CHECK_COUNT : MODEL); i++) {
        const struct check *check = &checks[i];
        if (check->needs & failed) {
            printf("%-9s not checked, because of a problem above\n", check->title);
            failed |= 1U << i;
            continue;
        }
        struct job job = {check, options};
        char *said = NULL;
        const int status = child_call(run_check, &job, sizeof job, &said);
        const int found = relay(check->title, said, &told);
        if (status < 0) {
            printf("%-9s PROBLEM: the check crashed (%s)\n", *said ? "" : check->title, strsignal(-status));
        }
        free(said);
        if (status != 0 || found) {
            printf("%-9s TO DO: %s\n", "", check->remedy);
            problems += found + (status < 0 || !found);
        }
        failed |= (unsigned)(status != 0) << i;
        /* Later checks hear all that the plugin has to say, whatever the user's level. */
        setenv("LOCKSTEP_LOG", "info", 1);
    }
    free(told);
    printf(problems ? "FAIL: %d problem%s\n" : "PASS: no problem found\n", problems, problems == 1 ? "" : "s");
    flush_output("the report");
    return problems ? STATUS_DIFFERENT : STATUS_EQUAL;
}
