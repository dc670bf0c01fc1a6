/* The lockstep command. docs/reference/command.md is its manual. */
#include "cli/common/util.h"
#include "cli/doctor/doctor.h"
#include "cli/host/host.h"
#include "cli/host/model.h"
#include "cli/options/options.h"
#include "cli/probe/probe.h"
#include "cli/receipts/record.h"
#include "cli/receipts/verify.h"
#include "cli/run/run.h"
#include "cli/score/score.h"

static int probe_or_score(const struct options *options) {
    model_check_files(options);
    struct lines input = options->command == COMMAND_SCORE ? lines_open(options->input) : (struct lines){0};
    struct devices devices;
    host_open(options);
    devices_start(options->devices, &devices);
    if (options->command == COMMAND_PROBE) {
        return probe_model(options, &devices);
    }
    score_lines(options, &devices, &input);
    lines_close(&input);
    return 0;
}

int main(int argc, char **argv) {
    (void)argc;
    const struct options options = options_parse(argv);
    switch (options.command) {
    case COMMAND_RUN: return run_tool(&options);
    case COMMAND_DOCTOR: return doctor_examine(&options);
    case COMMAND_RECORD: return record_generation(&options);
    case COMMAND_VERIFY: return verify_receipt(&options);
    default: return probe_or_score(&options);
    }
}
