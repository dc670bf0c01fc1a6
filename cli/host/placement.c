#include "cli/host/placement.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "cli/host/host.h"
#include "cli/host/schedule.h"
#include "env/log.h"

#include <string.h>

/* A node runs where its result lies. Host memory, pinned or not, is shared by the host's CPU and the plugin's. */
static bool is_on(const struct placement *placement, const struct ls_llama_tensor *node) {
    const struct devices *devices = placement->devices;
    void *buffer = node->view_src ? node->view_src->buffer : node->buffer;
    if (ls_llama.ggml_backend_buffer_is_host(buffer)) {
        return devices->is_cpu || host_plugin_computes(node);
    }
    const void *device = ls_llama.ggml_backend_buft_get_device(ls_llama.ggml_backend_buffer_get_type(buffer));
    for (int i = 0; i < devices->count; i++) {
        if (devices->list[i] == device) {
            return true;
        }
    }
    return device && device == placement->encoder_device;
}

static bool observe(struct ls_llama_tensor *node, bool ask, void *data) {
    struct placement *placement = data;
    (void)ask; /* always set, since no result is ever asked for */
    if (!node_computes(node) || node_looks_up_input(node)) {
        return false;
    }
    placement->nodes_seen++;
    if (is_on(placement, node)) {
        return false;
    }
    if (node_moves_cache(node) || (placement->has_host_layers && node_moves_values(node))) {
        placement->has_exact_moves = true;
        return false;
    }
    const struct node_label label = node_label_of(node);
    int known = 0;
    while (known < placement->stray_count && strcmp(placement->strays[known].op, label.op) != 0) {
        known++;
    }
    if (known == placement->stray_count && known < MAX_STRAY_OPS) {
        placement->strays[placement->stray_count++] = label;
    }
    return false;
}

void placement_check(const struct model *model, struct placement *placement) {
    /* A backend may take an op for one shape and not for another. So the cases have a batch above the 32
     * tokens at which hosts begin to move work, a single token, and several caches at once. */
    static const struct {
        struct schedule schedule;
        int length;
    } cases[] = {{{.block = 33, .last_logits_only = true}, 34}, {{.block = 1, .layout = CACHE_SEPARATE}, 1}};
    struct session session = {.model = model};
    *placement = (struct placement){.devices = model->devices, .has_host_layers = model->options->gpu_layers >= 0};
    for (int i = 0; i < COUNT(cases); i++) {
        schedule_play(&session, &(struct playback){.label = "checking where nodes run",
                                                   .schedule = &cases[i].schedule,
                                                   .draw = {.length = cases[i].length},
                                                   .observer = observe,
                                                   .data = placement});
    }
    session_close(&session);
    if (placement->nodes_seen == 0) {
        fail("the host showed none of its graph's nodes, so where they run cannot be checked");
    }
}

/* Asking for every result keeps nodes from fusing. */
static bool observe_each(struct ls_llama_tensor *node, bool ask, void *data) {
    if (ask) {
        observe(node, ask, data);
    }
    return true;
}

void placement_check_encoder(const struct model *model, struct placement *placement,
                             struct medium media[MEDIUM_KINDS]) {
    const struct encoder encoder = encoder_load(model, observe_each, placement);
    const int seen_before = placement->nodes_seen;
    placement->devices = model->devices;
    placement->encoder_device = host_numerics_version(encoder.device) ? encoder.device : NULL;
    for (int kind = 0; kind < MEDIUM_KINDS; kind++) {
        if (encoder_takes(&encoder, kind)) {
            media[kind] = medium_draw(&encoder, kind, MEDIUM_SMALL);
            progress("checking where the encoder's nodes run", kind, MEDIUM_KINDS);
            medium_encode(&media[kind]);
            media[kind].encoder = NULL;
        }
    }
    encoder_free(&encoder);
    if (placement->nodes_seen == seen_before) {
        fail("the host showed none of the encoder's nodes, so where they run cannot be checked");
    }
}

bool placement_warn(const struct model *model) {
    struct placement placement;
    placement_check(model, &placement);
    if (placement.stray_count > 0) {
        progress_clear();
        ls_log(LS_LOG_WARN,
               "%s \"%s\" runs off the device, so results may depend on the batch. lockstep probe lists all "
               "such ops and shows whether they do.",
               placement.strays[0].op, placement.strays[0].name);
    }
    return placement.stray_count > 0;
}
