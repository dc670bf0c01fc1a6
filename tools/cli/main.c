/* The lockstep command. docs/command.md is its manual. */
#include "tools/cli/host.h"
#include "tools/cli/model.h"
#include "tools/cli/options.h"
#include "tools/cli/probe.h"
#include "tools/cli/run.h"
#include "tools/cli/score.h"

int main(int argc, char **argv) {
    (void)argc;
    const struct options options = options_parse(argv);
    if (options.command == COMMAND_RUN) {
        return run_tool(&options);
    }
    model_check_files(&options);
    struct lines input = options.command == COMMAND_SCORE ? lines_open(options.input) : (struct lines){0};
    struct devices devices;
    host_open(&options);
    host_select(options.devices, &devices);
    if (options.command == COMMAND_PROBE) {
        return probe_model(&options, &devices);
    }
    score_lines(&options, &devices, &input);
    lines_close(&input);
    return 0;
}
