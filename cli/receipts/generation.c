#include "cli/receipts/generation.h"

#include "cli/common/util.h"
#include "cli/host/host.h"
#include "cli/host/placement.h"
#include "env/knobs.h"

#include <stdio.h>
#include <stdlib.h>

void generation_confine_to_cpu(struct options *options) {
    options->devices = NULL;
    options->gpu_layers = -1;
    options->cpu_moe = false;
    options->moe_cache = 0;
    options->moe_cache_cpu_share = 0;
}

void generation_open(struct options *options, const char *family, struct devices *devices) {
    const bool is_numerics1 = family && receipt_is_numerics1_family(family);
    if (is_numerics1) {
        generation_confine_to_cpu(options);
        setenv("LOCKSTEP_DEVICE", "reference", 1); /* so that no GPU is needed, or woken */
    }
    host_open(options);
    if (is_numerics1) {
        devices_start_numerics1(family, devices);
    } else {
        devices_start(options->devices, devices);
    }
    generation_family(devices);
}

const char *generation_family(const struct devices *devices) {
    for (int i = 0; i < devices->count; i++) {
        if (!host_family(devices->list[i])) {
            fail("%s is not a Lockstep device, so no other device can repeat its bits",
                 ls_llama.ggml_backend_dev_name(devices->list[i]));
        }
    }
    if (!ls_knobs()->batch_invariant) {
        fail("BATCH_INVARIANT is off, and receipts need it on");
    }
    return host_family(devices->list[0]);
}

void generation_print_device(const struct devices *devices) {
    printf("device    %s: %s, ", devices->names, ls_llama.ggml_backend_dev_description(devices->list[0]));
    if (devices->numerics_version == 1) {
        printf("%s family, ", host_family(devices->list[0]));
    }
    printf("numerics version %d\n", devices->numerics_version);
}

void generation_require_placement(const struct model *model) {
    struct placement placement;
    placement_check(model, &placement);
    if (placement.stray_count > 0) {
        fail("%s \"%s\" runs off the device, where its bits depend on the machine and the batch, so no receipt can be "
             "made or checked. lockstep probe lists all such ops.",
             placement.strays[0].op, placement.strays[0].name);
    }
}

static void check_token(const struct model *model, const char *kind, int index, int32_t token) {
    if (token >= model->vocabulary) {
        fail("%s token %d is %d, but this model's token ids are 0 to %d", kind, index + 1, token,
             model->vocabulary - 1);
    }
}

int generation_most_context(const struct model *model) {
    const int trained = ls_llama.llama_model_n_ctx_train(model->handle);
    return trained < RECEIPT_MOST_CONTEXT ? trained : RECEIPT_MOST_CONTEXT;
}

void generation_check(const struct model *model, const struct receipt *receipt) {
    for (int i = 0; i < receipt->prompt.count; i++) {
        check_token(model, "prompt", i, receipt->prompt.ids[i]);
    }
    for (int i = 0; i < receipt->step_count; i++) {
        check_token(model, "generated", i, receipt->steps[i].token);
    }
    const int most = generation_most_context(model);
    if (receipt->context > most) {
        fail("%d prompt tokens and %d more have a context of %d, and a receipt for this model may have %d",
             receipt->prompt.count, receipt->most_steps, receipt->context, most);
    }
}

void generation_begin(struct session *session, const struct receipt *receipt) {
    struct ls_llama_context_params params = session_params(session->model);
    params.n_ctx = (uint32_t)receipt->context;
    session_open(session, &params);
}

struct step generation_step(const struct session *session, int row, const struct receipt *receipt, int index) {
    const int vocabulary = session->model->vocabulary;
    const float *logits = session_logits(session, row);
    const int32_t token = sampler_draw(&receipt->sampling, index, logits, vocabulary);
    if (token < 0) {
        fail("the logits for generated token %d hold NaN or infinity: the model or the device is broken", index + 1);
    }
    return (struct step){token, digest_of(logits, (size_t)vocabulary * sizeof *logits)};
}

void generation_end(struct session *session) {
    session_close(session);
    ls_llama.llama_model_free(session->model->handle);
}
