/* lockstep-graphs: the plugin computes rightly what it accepts of a random graph. See docs/internals/testing.md. */
#include "tests/common/host.h"
#include "tests/ops/faults/faults.h"
#include "tests/ops/graphs/growth.h"
#include "tests/ops/graphs/judge.h"
#include "tests/ops/suite/check.h"

#include <getopt.h>
#include <ggml-cpu.h>
#include <inttypes.h>
#include <stdlib.h>

static const char usage[] = "usage: lockstep-graphs [--plugin LIB] [--device NAME] [--plant CHECK] [--first SEED] "
                            "[--count N] [-v]\n";

enum { PLUGIN, DEVICE, PLANT, FIRST, GRAPHS, OPTION_COUNT };
enum { DEFAULT_GRAPHS = 1000, MOST_FAILURES = 10 };

static int64_t number_or(const char *text, int64_t fallback) {
    char *end = NULL;
    const int64_t number = text ? strtoll(text, &end, 10) : fallback;
    if (text && (end == text || *end || number < 1 || number > INT32_MAX)) {
        die("\"%s\" is not a number from 1 to 2^31 - 1", text);
    }
    return number;
}

static bool graph_passes(const struct bench *bench, int64_t seed, bool verbose) {
    struct test_case c = {.op = "RANDOM", .flags = SMALL, .build = grow_graph, .params = (void *)&bench->backend};
    struct verdict verdict = {0};
    snprintf(c.name, sizeof c.name, "%" PRId64, seed);
    blame_a_crash_on("seed", c.name);
    check_case(bench, &c, &verdict);
    if (verdict.failed) {
        printf("FAIL seed %s\n%s", c.name, verdict.text);
    } else if (verbose) {
        printf("ok seed %s %016" PRIx64 "\n", c.name, verdict.output_hash);
    }
    return !verdict.failed;
}

int main(int argc, char **argv) {
    static const struct option known[] = {{"plugin", 1, NULL, PLUGIN}, {"device", 1, NULL, DEVICE},
                                          {"plant", 1, NULL, PLANT},   {"first", 1, NULL, FIRST},
                                          {"count", 1, NULL, GRAPHS},  {NULL, 0, NULL, 0}};
    const char *options[OPTION_COUNT] = {NULL};
    bool verbose = false;
    setvbuf(stdout, NULL, _IOLBF, 0);
    int option = 0;
    while ((option = getopt_long(argc, argv, "v", known, NULL)) != -1 && option != '?') {
        if (option == 'v') {
            verbose = true;
        } else {
            options[option] = optarg;
        }
    }
    if (option == '?' || optind < argc) {
        fputs(usage, stderr);
        return 2;
    }
    const int64_t first = number_or(options[FIRST], 1);
    const int64_t count = number_or(options[GRAPHS], DEFAULT_GRAPHS);
    const enum check plant = check_named(options[PLANT]);
    struct bench bench = {.cpu = ggml_backend_cpu_init()};
    ggml_backend_reg_t reg = host_load(options[PLUGIN]);
    ggml_backend_dev_t device = host_device(reg, options[DEVICE]);
    bench.backend = host_start(device);
    plant_fault_for(plant, bench.backend);
    if (host_reference_device(reg) && (!host_is_reference(device) || plant == CHECK_REFERENCE)) {
        bench.reference = host_start(host_reference_device(reg));
    }
    printf("%s: %s\n", ggml_backend_dev_name(device), ggml_backend_dev_description(device));
    int64_t run = 0;
    int64_t failed = 0;
    while (run < count && failed < MOST_FAILURES) {
        failed += !graph_passes(&bench, first + run++, verbose);
    }
    blame_a_crash_on(NULL, NULL);
    printf("%" PRId64 " nodes: %" PRId64 " strided, %" PRId64 " broadcast, %" PRId64 " in place, %" PRId64
           " empty, %" PRId64 " from empty, %" PRId64 " unjudged\n%" PRId64 " of %" PRId64 " graphs passed\n",
           census.nodes, census.strided, census.broadcast, census.in_place, census.empty, census.from_empty,
           census.unjudged, run - failed, run);
    ggml_backend_free(bench.reference);
    ggml_backend_free(bench.backend);
    ggml_backend_free(bench.cpu);
    return failed ? 1 : 0;
}
