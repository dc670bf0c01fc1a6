#include "cli/tune/tune.h"

#include "cli/common/file.h"
#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "cli/host/locate.h"
#include "cli/host/model.h"
#include "cli/tune/workload.h"
#include "compat/llama/abi.h"
#include "compat/llama/graphs.h"
#include "env/log.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define FILE_NAME "tuning"

enum { FEWEST_ROUNDS = 3, MOST_ROUNDS = 50 };
static const double card_seconds = 45;     /* no setting is begun after this */
static const double setting_seconds = 0.1; /* for its rounds */
static const double least_gain = 1.03;     /* over the built-in choice. Less may be noise. */

struct card {
    void *device, *backend;
    const struct ls_tuner *tuner;
    const struct shapes *shapes;
    int settings, options, changed, differing; /* counts, for the report */
};

/* The timing of one setting. */
struct contest {
    int number;
    struct ls_setting setting;
    struct workload workload;
    int count;
    int entrants[LS_MOST_OPTIONS]; /* the options that are timed, starting with the built-in one */
    double seconds[LS_MOST_OPTIONS];
};

static void compare_bits(struct card *card, const struct contest *contest) {
    const struct ls_setting *setting = &contest->setting;
    const size_t bytes = contest->workload.bytes;
    char *results = allocate(2, bytes);
    for (int i = 0; i < contest->count; i++) {
        const int option = contest->entrants[i];
        card->tuner->choose(card->device, contest->number, option);
        workload_compute(&contest->workload, card->backend, i ? results + bytes : results);
        if (i && memcmp(results, results + bytes, bytes) != 0) {
            progress_clear();
            printf("%-16s %s gives OTHER BITS than the built-in choice\n", setting->name,
                   setting->options[option].name);
            card->differing++;
        }
    }
    free(results);
}

/* The first run leaves the L2 cache as this option does. It is not timed, since the option before it would count. */
static double run_option(const struct card *card, const struct contest *contest, int option) {
    card->tuner->choose(card->device, contest->number, option);
    workload_run(&contest->workload, card->backend);
    return workload_run(&contest->workload, card->backend);
}

static int by_time(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The options take turns, so that a change of the card's clock meets them all. Each gets its median. */
static void time_options(const struct card *card, struct contest *contest) {
    for (int i = 0; i < contest->count; i++) { /* after which each has its CUDA graph */
        run_option(card, contest, contest->entrants[i]);
    }
    double seconds[LS_MOST_OPTIONS][MOST_ROUNDS];
    const double end = seconds_now() + setting_seconds;
    int rounds = 0;
    for (; rounds < FEWEST_ROUNDS || (rounds < MOST_ROUNDS && seconds_now() < end); rounds++) {
        for (int i = 0; i < contest->count; i++) {
            seconds[i][rounds] = run_option(card, contest, contest->entrants[i]);
        }
    }
    for (int i = 0; i < contest->count; i++) {
        const int option = contest->entrants[i];
        qsort(seconds[i], (size_t)rounds, sizeof(double), by_time);
        contest->seconds[option] = seconds[i][rounds / 2];
        ls_log(LS_LOG_PLAN, "timed %s %s: %.1f us", contest->setting.name, contest->setting.options[option].name,
               1e6 * contest->seconds[option]);
    }
}

static int winner_of(const struct contest *contest) {
    int fastest = 0;
    for (int i = 1; i < contest->count; i++) {
        const int option = contest->entrants[i];
        fastest = contest->seconds[option] < contest->seconds[fastest] ? option : fastest;
    }
    return contest->seconds[fastest] * least_gain < contest->seconds[0] ? fastest : 0;
}

static void report_change(struct card *card, const struct contest *contest, int winner) {
    const struct ls_setting *setting = &contest->setting;
    const double before = contest->seconds[setting->chosen];
    progress_clear();
    if (!card->changed++) {
        printf("%-16s %-20s %-20s %9s %9s\n", "setting", "was", "is", "was, us", "is, us");
    }
    printf("%-16s %-20s %-20s %9.0f %9.0f  %.2fx\n", setting->name, setting->options[setting->chosen].name,
           setting->options[winner].name, 1e6 * before, 1e6 * contest->seconds[winner],
           before / contest->seconds[winner]);
}

static void tune_setting(struct card *card, int number, const struct ls_setting *setting) {
    struct contest contest = {.number = number, .setting = *setting};
    if (!workload_open(&contest.workload, card->device, card->shapes, setting)) {
        return;
    }
    for (int option = 0; option < setting->count; option++) {
        if (setting->options[option].is_worth_timing || option == setting->chosen) {
            contest.entrants[contest.count++] = option;
        }
    }
    compare_bits(card, &contest);
    time_options(card, &contest);
    const int winner = winner_of(&contest);
    card->tuner->choose(card->device, number, winner);
    card->settings++;
    card->options += contest.count;
    if (winner != setting->chosen) {
        report_change(card, &contest, winner);
    }
    workload_close(&contest.workload);
}

static void make_folders(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0700) != 0 && errno != EEXIST) {
            fail("cannot make the cache folder %s: %s", path, strerror(errno));
        }
        *slash = '/';
    }
}

static char *file_text(const struct card *card) {
    char *text = card->tuner->text(card->device);
    if (!text) {
        fail("out of memory");
    }
    return text;
}

static void print_heading(const struct card *card, const char *model) {
    char *text = file_text(card);
    printf("%.*s\nself-check: %s\nshapes: %s\n", (int)strcspn(text, "\n"), text, host_self_check(card->device),
           model ? basename(model) : "an 8B model's, in the usual types");
    free(text);
}

static void tune_settings(struct card *card) {
    const double start = seconds_now();
    struct ls_setting setting;
    int total = 0;
    while (card->tuner->setting(card->device, total, &setting)) {
        total++;
    }
    int number = 0;
    for (; number < total && seconds_now() - start < card_seconds; number++) {
        progress("tuning", number, total);
        card->tuner->setting(card->device, number, &setting);
        tune_setting(card, number, &setting);
    }
    progress_clear();
    printf("timed %d options of %d settings in %.0f s, and changed %d\n", card->options, card->settings,
           seconds_now() - start, card->changed);
    if (number < total) {
        printf("time ran out after %s; the later settings stay as they were\n", setting.name);
    }
}

static bool tune_card(struct card *card, const char *model) {
    char *path = NULL;
    const char *why = card->tuner->path(card->device, &path);
    if (why) {
        fail("cannot tune %s: %s", ls_llama.ggml_backend_dev_name(card->device), why);
    }
    make_folders(path);
    file_check_writable(FILE_NAME, path, true);
    print_heading(card, model);
    card->backend = ls_llama.ggml_backend_dev_init(card->device, NULL);
    if (!card->backend) {
        fail("the device does not start: %s", host_errors());
    }
    tune_settings(card);
    ls_llama.ggml_backend_free(card->backend);
    if (card->differing) {
        puts("FAIL: the bits differ, so nothing is saved. Please report this, with all the lines above.");
    } else {
        char *text = file_text(card);
        file_write(FILE_NAME, path, text, true);
        free(text);
        printf("PASS: every option gave the same bits. Saved %s\n", path);
    }
    free(path);
    return !card->differing;
}

static const struct ls_tuner *tuner_of(void *device) {
    const lockstep_tuner_t tuner = (lockstep_tuner_t)ls_llama.ggml_backend_reg_get_proc_address(
        ls_llama.ggml_backend_dev_backend_reg(device), "lockstep_tuner");
    if (!tuner || strcmp(tuner()->version, LS_VERSION) != 0) {
        fail("the plugin is not Lockstep's, or is of another version than this command");
    }
    return tuner();
}

/* Cards of one name share a file. */
static bool repeats_a_card(const struct devices *devices, int index) {
    bool repeats = false;
    for (int i = 0; i < index; i++) {
        repeats |= strcmp(ls_llama.ggml_backend_dev_description(devices->list[i]),
                          ls_llama.ggml_backend_dev_description(devices->list[index])) == 0;
    }
    return repeats;
}

int tune_cards(const struct options *options) {
    char library[PATH_MAX];
    struct devices devices;
    if (options->model) {
        model_check_files(options);
    }
    setenv("LOCKSTEP_BATCH_INVARIANT", "1", 1); /* only the exact kernels have options */
    host_open(options);
    locate_library(options, library);
    const char *problem = ls_graphs_bind(library);
    if (problem) {
        fail("cannot use %s: %s", library, problem);
    }
    const struct shapes shapes = shapes_of(options->model);
    devices_start(NULL, &devices);
    bool is_equal = true;
    for (int i = 0; i < devices.count; i++) {
        struct card card = {.device = devices.list[i], .tuner = tuner_of(devices.list[i]), .shapes = &shapes};
        is_equal &= repeats_a_card(&devices, i) || tune_card(&card, options->model);
    }
    free(shapes.matrices);
    flush_output("the report");
    return is_equal ? STATUS_EQUAL : STATUS_DIFFERENT;
}
