/* The lockstep command. docs/command.md is its manual. */
#include "tools/cli/host.h"
#include "tools/cli/model.h"
#include "tools/cli/options.h"
#include "tools/cli/probe.h"
#include "tools/cli/run.h"

int main(int argc, char **argv) {
    (void)argc;
    const struct options options = options_parse(argv);
    if (options.command == COMMAND_RUN) {
        return run_tool(&options);
    }
    model_check_file(options.model);
    struct devices devices;
    host_open(&options);
    host_select(options.devices, &devices);
    return probe_model(&options, &devices);
}
