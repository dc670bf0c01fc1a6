/* lockstep-ops: the op suite. See docs/internals/testing.md. */
#include "tests/common/host.h"
#include "tests/ops/faults/faults.h"
#include "tests/ops/suite/check.h"
#include "tests/ops/suite/golden.h"
#include "tests/ops/suite/perf.h"
#include "tests/ops/suite/sms.h"

#include <getopt.h>
#include <ggml-cpu.h>
#include <inttypes.h>
#include <limits.h>
#include <malloc.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: lockstep-ops [test|support|perf] [options]\n"
    "  --plugin LIB   the backend library (default: libggml-lockstep.so beside this program)\n"
    "  --device NAME  LOCKSTEP0, ..., or reference (default: the first)\n"
    "  --op A,B       only these ops\n"
    "  --case A,B     only cases whose name contains one of these; '+' joins parts that must all occur,\n"
    "                 and '^' ties a part to the name's start\n"
    "  --size A,B     small, large, perf (default: what suits the mode and the device)\n"
    "  --golden FILE  compare with recorded hashes\n"
    "  --record FILE  record hashes; needs a clean run\n"
    "  --plant CHECK  plant a fault in the plugin that this check must catch\n"
    "  --peer LIB     perf: time another backend library in turn with the plugin\n"
    "  --processors N plan as if the device had this many SMs\n"
    "  --once         compute each case once and hash it; skip the oracle, the twins and the reference\n"
    "  --repeats N    run each case N more times\n"
    "  --shard I/N    only every Nth of the chosen cases, from the Ith\n"
    "  -v             a line for each case, and every failure in full\n";

/* For each op, so many failures are shown in full and so many more by name. */
enum { FULL_FAILURES = 5, NAMED_FAILURES = 20 };

enum mode { MODE_TEST, MODE_SUPPORT, MODE_PERF };
enum { PLUGIN, DEVICE, OP, CASE, SIZE, GOLDEN, RECORD, PLANT, PEER, PROCESSORS, ONCE, REPEATS, SHARD, OPTION_COUNT };

struct suite {
    enum mode mode;
    const char *options[OPTION_COUNT];
    bool verbose;
    unsigned sizes;
    int shard, shards; /* the shard counts from 0 */
    enum check plant;  /* the check that a planted fault must trip, or CHECK_COUNT */
    struct bench bench;
    ggml_backend_t arms[ARM_COUNT];
    struct golden *golden, *recording;
};

struct tally {
    int run, failed, by_check[CHECK_COUNT];
    double nmse, start;
};

static bool contains_all(const char *name, char *parts) {
    for (const char *part = strsep(&parts, "+"); part; part = strsep(&parts, "+")) {
        if (*part == '^' ? strstr(name, part + 1) != name : !strstr(name, part)) {
            return false;
        }
    }
    return true;
}

static bool matches(const char *list, const char *name, bool whole) {
    if (!list) {
        return true;
    }
    char *copy = duplicate(list, strlen(list) + 1);
    char *rest = copy;
    bool found = false;
    for (char *item = strsep(&rest, ","); item && !found; item = strsep(&rest, ",")) {
        found = whole ? strcmp(item, name) == 0 : contains_all(name, item);
    }
    free(copy);
    return found;
}

static unsigned parse_sizes(const char *list) {
    static const char *const names[] = {"small", "large", "perf"};
    char *copy = duplicate(list, strlen(list) + 1);
    char *rest = copy;
    unsigned sizes = 0;
    for (const char *item = strsep(&rest, ","); item; item = strsep(&rest, ",")) {
        sizes |= (unsigned)SMALL << choose("size", item, names, (int)COUNT(names));
    }
    free(copy);
    return sizes;
}

/* A number from 1 to `limit` that ends at `stop`, or 0. */
static int parse_count(const char *text, char stop, long limit) {
    char *end = NULL;
    const long count = strtol(text, &end, 10);
    return *end == stop && count >= 1 && count <= limit ? (int)count : 0;
}

static void parse_amount_of_work(struct suite *suite) {
    const char *const *options = suite->options;
    suite->bench.once = options[ONCE];
    if (options[ONCE] && (options[RECORD] || options[REPEATS])) {
        die("--once goes with neither --record nor --repeats");
    }
    suite->bench.repeats = options[REPEATS] ? parse_count(options[REPEATS], '\0', INT_MAX) : 0;
    if (options[REPEATS] && !suite->bench.repeats) {
        die("--repeats takes a positive number");
    }
    const char *shard = options[SHARD] ? options[SHARD] : "1/1";
    const char *slash = strchr(shard, '/');
    suite->shards = slash ? parse_count(slash + 1, '\0', INT_MAX) : 0;
    suite->shard = parse_count(shard, '/', suite->shards) - 1;
    if (suite->shard < 0) {
        die("--shard takes I/N, with I from 1 to N");
    }
    share_cores(suite->shards);
}

static void parse_arguments(struct suite *suite, int argc, char **argv) {
    static const char *const modes[] = {"test", "support", "perf"};
    static const struct option known[] = {{"plugin", 1, NULL, PLUGIN}, {"device", 1, NULL, DEVICE},
                                          {"op", 1, NULL, OP},         {"case", 1, NULL, CASE},
                                          {"size", 1, NULL, SIZE},     {"golden", 1, NULL, GOLDEN},
                                          {"record", 1, NULL, RECORD}, {"plant", 1, NULL, PLANT},
                                          {"peer", 1, NULL, PEER},     {"processors", 1, NULL, PROCESSORS},
                                          {"once", 0, NULL, ONCE},     {"repeats", 1, NULL, REPEATS},
                                          {"shard", 1, NULL, SHARD},   {"help", 0, NULL, 'h'},
                                          {NULL, 0, NULL, 0}};
    for (int option = 0; (option = getopt_long(argc, argv, "vh", known, NULL)) != -1;) {
        if (option < OPTION_COUNT) {
            suite->options[option] = optarg ? optarg : "";
        } else if (option == 'v') {
            suite->verbose = true;
        } else {
            fputs(usage, option == 'h' ? stdout : stderr);
            exit(option == 'h' ? 0 : 2);
        }
    }
    if (argc - optind > 1) {
        die("unexpected argument \"%s\"", argv[optind + 1]);
    }
    suite->mode = optind < argc ? choose("mode", argv[optind], modes, (int)COUNT(modes)) : MODE_TEST;
    const char *const *options = suite->options;
    if (suite->mode != MODE_TEST && (options[GOLDEN] || options[RECORD] || options[ONCE] || options[REPEATS])) {
        die("--golden, --record, --once and --repeats belong to test mode");
    }
    parse_amount_of_work(suite);
    if (suite->mode != MODE_PERF && options[PEER]) {
        die("--peer belongs to perf mode");
    }
    suite->sizes = options[SIZE] ? parse_sizes(options[SIZE]) : 0;
    suite->plant = check_named(options[PLANT]);
    if (suite->plant == CHECK_GOLDEN && !options[GOLDEN]) {
        die("--plant golden needs --golden");
    }
    const bool times_and_checks =
        suite->mode == MODE_PERF && (suite->plant == CHECK_RUN || suite->plant == CHECK_ORACLE);
    if (options[PLANT] && suite->mode != MODE_TEST && !times_and_checks) {
        die("--plant belongs to test mode; perf mode has only the checks run and oracle");
    }
}

static void open_devices(struct suite *suite) {
    ggml_backend_reg_t reg = host_load(suite->options[PLUGIN]);
    ggml_backend_dev_t device = host_device(reg, suite->options[DEVICE]);
    ggml_backend_dev_t reference = host_reference_device(reg);
    const bool on_gpu = reference && !host_is_reference(device);
    const int version = host_numerics_version(reg);
    if (suite->options[RECORD] && !reference) {
        die("--record needs one of Lockstep's devices");
    }
    suite->bench.may_vary = host_may_vary(reg);
    if (suite->bench.may_vary && (suite->options[RECORD] || suite->options[GOLDEN])) {
        die("--golden and --record need BATCH_INVARIANT on");
    }
    if (suite->options[RECORD]) {
        suite->recording = golden_new(version, ggml_backend_dev_description(device));
    }
    if (suite->options[GOLDEN]) {
        suite->golden = golden_read(suite->options[GOLDEN], version);
    }
    if (!suite->sizes) {
        const unsigned defaults[] = {on_gpu || suite->recording ? SMALL | LARGE : SMALL, SMALL | LARGE | PERF, PERF};
        suite->sizes = defaults[suite->mode];
    }
    if (suite->options[PROCESSORS]) {
        if (!reference) {
            die("--processors needs one of Lockstep's devices");
        }
        set_sms(device, suite->options[PROCESSORS]);
    }
    suite->arms[ARM_PLUGIN] = suite->bench.backend = host_start(device);
    plant_fault_for(suite->plant, suite->bench.backend);
    suite->bench.cpu = ggml_backend_cpu_init();
    suite->bench.is_foreign = version == 0;
    if (reference && !suite->bench.once && (on_gpu || suite->plant == CHECK_REFERENCE)) {
        suite->bench.reference = host_start(reference);
    }
    printf("%s: %s, numerics version %d\n", ggml_backend_dev_name(device), ggml_backend_dev_description(device),
           version);
    if (suite->options[PEER]) {
        ggml_backend_dev_t peer = host_device(host_load(suite->options[PEER]), NULL);
        suite->arms[ARM_PEER] = host_start(peer);
        suite->arms[ARM_PEER_AGAIN] = host_start(peer);
        printf("peer %s: %s\n", ggml_backend_dev_name(peer), ggml_backend_dev_description(peer));
    }
}

static void close_devices(struct suite *suite) {
    for (int i = 0; i < ARM_COUNT; i++) {
        ggml_backend_free(suite->arms[i]);
    }
    ggml_backend_free(suite->bench.reference);
    ggml_backend_free(suite->bench.cpu);
    golden_free(suite->golden);
    golden_free(suite->recording);
}

static void judge(const struct suite *suite, const struct test_case *c, struct verdict *verdict) {
    if (suite->mode == MODE_PERF) {
        perf_case(suite->arms, c, verdict);
        return;
    }
    if (suite->mode == MODE_SUPPORT) {
        check_support(&suite->bench, c, verdict);
        return;
    }
    check_case(&suite->bench, c, verdict);
    const bool has_result = !(c->flags & REFUSED) && !(verdict->failed & (1U << CHECK_SUPPORT | 1U << CHECK_RUN));
    if (has_result && suite->golden && c->flags & (SMALL | LARGE)) {
        golden_check(suite->golden, c, verdict);
    }
    if (has_result && suite->recording) {
        golden_add(suite->recording, c, verdict);
    }
}

static void print_failure(const struct test_case *c, const struct verdict *verdict, bool in_full) {
    printf("FAIL %s %s:", c->op, c->name);
    for (int check = 0; check < CHECK_COUNT; check++) {
        if (verdict->failed >> check & 1) {
            printf(" %s", check_names[check]);
        }
    }
    printf("\n%s", in_full ? verdict->text : "");
}

static void run_case(const struct suite *suite, const struct test_case *c, struct tally *tally) {
    struct verdict verdict = {0};
    const double start = seconds();
    blame_a_crash_on(c->op, c->name);
    judge(suite, c, &verdict);
    tally->run++;
    tally->nmse = fmax(tally->nmse, verdict.nmse);
    for (int check = 0; check < CHECK_COUNT; check++) {
        tally->by_check[check] += (int)(verdict.failed >> check & 1);
    }
    if (verdict.failed) {
        tally->failed++;
        const bool lost = !device_works(suite->bench.backend);
        if (lost || suite->verbose || tally->failed <= FULL_FAILURES + NAMED_FAILURES) {
            print_failure(c, &verdict, lost || suite->verbose || tally->failed <= FULL_FAILURES);
        }
        if (lost) {
            printf("the device was lost in %s %s: no later case can run\n", c->op, c->name);
            exit(1);
        }
    } else if (suite->mode == MODE_SUPPORT || (suite->verbose && c->flags & REFUSED)) {
        printf("%s %s %s\n", c->flags & REFUSED ? "declined" : "accepted", c->op, c->name);
    } else if (suite->mode == MODE_TEST && suite->verbose) {
        printf("ok %s %s %016" PRIx64 " %016" PRIx64 " NMSE %.1e worst row %.1e %.0f ms\n", c->op, c->name,
               verdict.input_hash, verdict.output_hash, verdict.nmse, verdict.worst_row, (seconds() - start) * 1e3);
    }
}

static void print_tally(const struct suite *suite, const char *op, const struct tally *tally) {
    printf("%-14s %4d of %4d passed in %4.1f s", op, tally->run - tally->failed, tally->run, seconds() - tally->start);
    if (suite->mode == MODE_TEST && !suite->bench.once) {
        printf(", NMSE to %.1e", tally->nmse);
    }
    for (int check = 0; check < CHECK_COUNT; check++) {
        if (tally->by_check[check]) {
            printf(", %d failed %s", tally->by_check[check], check_names[check]);
        }
    }
    printf("\n");
}

static bool is_selected(const struct suite *suite, const struct test_case *c) {
    return c->flags & suite->sizes && !(suite->mode == MODE_PERF && c->flags & REFUSED) &&
           matches(suite->options[OP], c->op, true) && matches(suite->options[CASE], c->name, false);
}

/* Names the chosen cases that this host cannot build, so that none passes in silence. Returns how many. */
static int print_absent(const struct suite *suite) {
    int count = 0;
    int chosen = 0;
    const struct test_case *cases = absent_cases(&count);
    for (const struct test_case *c = cases; c < cases + count; c++) {
        chosen += is_selected(suite, c);
        if (is_selected(suite, c) && !(c->flags & REFUSED) && (suite->verbose || suite->mode == MODE_SUPPORT)) {
            printf("absent %s %s\n", c->op, c->name);
        }
    }
    if (chosen) {
        printf("cases left out, since ggml %s cannot build them: %d\n", ggml_version(), chosen);
    }
    return chosen;
}

int main(int argc, char **argv) {
    struct suite suite = {0};
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* Cases allocate and free megabytes in turn; giving them back to the kernel each time is slow. */
    mallopt(M_MMAP_THRESHOLD, (int)(32 * MIB));
    mallopt(M_TRIM_THRESHOLD, (int)(1024 * MIB));
    parse_arguments(&suite, argc, argv);
    open_devices(&suite);
    if (suite.mode == MODE_PERF) {
        perf_heading(suite.options[PEER]);
    }
    int count = 0;
    int chosen = 0;
    int run = 0;
    int failed = 0;
    const struct test_case *cases = all_cases(&count);
    for (int i = 0; i < count;) {
        struct tally tally = {.start = seconds()};
        const char *op = cases[i].op;
        for (; i < count && strcmp(cases[i].op, op) == 0; i++) {
            if (is_selected(&suite, &cases[i]) && chosen++ % suite.shards == suite.shard) {
                run_case(&suite, &cases[i], &tally);
            }
        }
        if (tally.run) {
            print_tally(&suite, op, &tally);
        }
        run += tally.run;
        failed += tally.failed;
    }
    blame_a_crash_on(NULL, NULL);
    const int absent = print_absent(&suite);
    if (chosen == 0) {
        die("no case matches%s", absent ? " that this host can build" : "");
    }
    printf("%d of %d cases passed%s\n", run - failed, run, failed && suite.recording ? "; nothing recorded" : "");
    if (suite.recording && !failed) {
        golden_write(suite.recording, suite.options[RECORD]);
    }
    close_devices(&suite);
    return failed ? 1 : 0;
}
