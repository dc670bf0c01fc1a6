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

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_SAID = 1 << 16 };

#define PROBLEM "lockstep: warning: "

static void speak_to(int answer) {
    dup2(answer, STDOUT_FILENO);
    dup2(answer, STDERR_FILENO);
    setvbuf(stdout, NULL, _IONBF, 0);
}

static int check_knobs(const struct options *options, int answer) {
    static const char *const foreign[] = {"CUDA_VISIBLE_DEVICES=", "GGML_BACKEND_PATH=", "LLAMA_ARG_DEVICE="};
    struct ls_knob_setting setting;
    (void)options;
    speak_to(answer);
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
    return 0;
}

/* Apart from the list, which must show the user's log level, although that may silence warnings. */
static int check_values(const struct options *options, int answer) {
    (void)options;
    speak_to(answer);
    ls_knobs_warn();
    if (!ls_knobs()->batch_invariant) {
        puts(PROBLEM "BATCH_INVARIANT is off, which permits logits that depend on the batch");
    }
    if (!ls_knobs()->offload) {
        puts(PROBLEM "LOCKSTEP_OFFLOAD is off, which leaves weights in host memory to llama.cpp's CPU backend");
    }
    return 0;
}

static int check_driver(const struct options *options, int answer) {
    (void)options;
    speak_to(answer);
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
    return 0;
}

static int check_host(const struct options *options, int answer) {
    char path[PATH_MAX];
    speak_to(answer);
    locate_library(options, path);
    puts(path);
    host_open(&(struct options){.command = options->command, .host = options->host, .devices = "CPU"});
    printf("ggml %s\n", ls_llama.ggml_version());
    return 0;
}

static int check_calls(const struct options *options, int answer) {
    speak_to(answer);
    host_open(&(struct options){.command = options->command, .host = options->host, .devices = "CPU"});
    host_require_models();
    puts("probe, score, record and verify can use this llama.cpp");
    return 0;
}

static int check_plugin(const struct options *options, int answer) {
    char path[PATH_MAX];
    speak_to(answer);
    locate_plugin(options, path);
    puts(path);
    return 0;
}

static int check_devices(const struct options *options, int answer) {
    struct devices devices;
    speak_to(answer);
    host_open(options);
    host_select(NULL, &devices);
    for (int i = 0; i < devices.count; i++) {
        void *device = devices.list[i];
        size_t available = 0;
        size_t total = 0;
        ls_llama.ggml_backend_dev_memory(device, &available, &total);
        printf("%s: %s, %zu of %zu MiB free\n", ls_llama.ggml_backend_dev_name(device),
               ls_llama.ggml_backend_dev_description(device), available >> 20, total >> 20);
        if (!host_family(device) || !host_self_check(device)) {
            fail("the plugin is not Lockstep's, or is older than this command");
        }
        printf("  %s family, numerics version %d\n  self-check: %s\n", host_family(device), devices.numerics_version,
               host_self_check(device));
    }
    const unsigned gpus = ls_knobs()->device == LS_DEVICE_AUTO ? nvml_ask().gpus : 0;
    if (gpus > 0 && starts_with(ls_llama.ggml_backend_dev_description(devices.list[0]), "Lockstep reference")) {
        puts(PROBLEM "the driver has a GPU, but the plugin uses none");
    }
    return 0;
}

static int check_model(const struct options *options, int answer) {
    struct devices devices;
    speak_to(answer);
    puts(options->model);
    model_check_files(options);
    setenv("LOCKSTEP_LOG", "warn", 1);
    host_open(options);
    host_select(NULL, &devices);
    host_require_models();
    const struct model model = model_load(options, &devices);
    if (model.has_encoder || !session_keeps_cache(&model)) {
        printf("it loads on %s. It %s, so where its nodes run is not checked.\n", devices.names,
               model.has_encoder ? "has an encoder" : "keeps no cache");
    } else if (!placement_warn(&model)) {
        printf("every node but the input embedding runs on %s\n", devices.names);
    }
    return 0;
}

static const char correct_it[] = "Correct the variable, or unset it to get the default.";

enum { KNOBS, VALUES, DRIVER, HOST, CALLS, PLUGIN, DEVICES, MODEL, CHECK_COUNT };

static const struct check {
    const char *title;
    child_work work;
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
                 "plugin refuses needs a newer Lockstep. LOCKSTEP_DEVICE=reference works with no GPU. One that "
                 "fails its self-check is still exact, but slow: try another driver, and test the card."},
    [MODEL] = {"model", check_model, 1 << CALLS | 1 << DEVICES,
               "Fetch a missing or damaged file again. For an op that runs off the device, lockstep probe shows "
               "whether the logits depend on the batch."},
};

/* Prints the lines that no earlier check gave, and returns the number of problems among them. */
static int relay(const char *title, char *said, char **told) {
    int problems = 0;
    for (char *rest = said, *line; (line = strsep(&rest, "\n")) && (*line || rest);) {
        const bool is_problem = starts_with(line, PROBLEM) || starts_with(line, "lockstep: error: ");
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
    char *said = allocate(MOST_SAID, 1);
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
        const int status = child_run(check->work, options, said, MOST_SAID);
        const int found = relay(check->title, said, &told);
        if (status < 0) {
            printf("%-9s PROBLEM: the check crashed (%s)\n", *said ? "" : check->title, strsignal(-status));
        }
        if (status != 0 || found) {
            printf("%-9s TO DO: %s\n", "", check->remedy);
            problems += found + (status < 0 || !found);
        }
        failed |= (unsigned)(status != 0) << i;
        /* Later checks hear all that the plugin has to say, whatever the user's level. */
        setenv("LOCKSTEP_LOG", "info", 1);
    }
    free(said);
    free(told);
    printf(problems ? "FAIL: %d problem%s\n" : "PASS: no problem found\n", problems, problems == 1 ? "" : "s");
    flush_output("the report");
    return problems ? STATUS_DIFFERENT : STATUS_EQUAL;
}
