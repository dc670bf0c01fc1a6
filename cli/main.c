/* The lockstep command. docs/reference/command.md is its manual. */
#include "cli/common/file.h"
#include "cli/common/util.h"
#include "cli/doctor/doctor.h"
#include "cli/host/host.h"
#include "cli/host/model.h"
#include "cli/options/options.h"
#include "cli/probe/probe.h"
#include "cli/receipts/receipt.h"
#include "cli/receipts/record.h"
#include "cli/receipts/verify.h"
#include "cli/run/run.h"
#include "cli/score/score.h"
#include "cli/served/served.h"
#include "cli/tune/tune.h"
#include "cli/worker/worker.h"

#include <stdlib.h>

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

static int verify(const struct options *options) {
    char *text = file_read_text("receipt", options->receipt, RECEIPT_MOST_BYTES);
    if (options->setting_flag && receipt_is_in(text)) {
        fail("a receipt holds its own settings; --%s is for a server's response", options->setting_flag);
    }
    const int status = served_is_in(text) ? served_verify(options, text) : verify_receipt(options, text);
    free(text);
    return status;
}

int main(int argc, char **argv) {
    (void)argc;
    const struct options options = options_parse(argv);
    switch (options.command) {
    case COMMAND_RUN: return run_tool(&options);
    case COMMAND_DOCTOR: return doctor_examine(&options);
    case COMMAND_TUNE: return tune_cards(&options);
    case COMMAND_RECORD: return record_generation(&options);
    case COMMAND_VERIFY: return verify(&options);
    case COMMAND_WORKER: return worker_serve(&options);
    default: return probe_or_score(&options);
    }
}
