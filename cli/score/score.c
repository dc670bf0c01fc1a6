#include "cli/score/score.h"

#include "cli/common/progress.h"
#include "cli/host/placement.h"
#include "cli/score/scorer.h"

void score_lines(const struct options *options, const struct devices *devices, struct lines *input) {
    host_require_models();
    const struct model model = model_load(options, devices);
    if (!devices->is_cpu) {
        placement_warn(&model);
    }
    struct scorer *scorer = scorer_open(&model, input->name);
    scorer_expect(scorer, lines_count(input));
    progress_clear();
    for (;;) {
        size_t length = 0;
        const char *line = lines_next(input, false, &length);
        if (!line) {
            scorer_drain(scorer); /* the caller may be waiting for an answer before it sends more */
            line = lines_next(input, true, &length);
        }
        if (!line) {
            break;
        }
        scorer_add(scorer, line, length, input->number);
    }
    scorer_close(scorer);
    ls_llama.llama_model_free(model.handle);
}
