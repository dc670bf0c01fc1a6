#include "cli/probe/report.h"

#include "cli/common/json.h"
#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "env/knobs.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const char why_skipped[] = "not applicable: llama.cpp cannot remove tokens from this model's memory";

static const char *verdict_of(const struct comparison *row) {
    return row->differing ? "different" : row->skipped ? "skipped" : "equal";
}

static const char *description_of(const struct devices *devices) {
    return ls_llama.ggml_backend_dev_description(devices->list[0]);
}

static int name_width(const struct report *report) {
    return report->options->mmproj ? 26 : 20;
}

static void print_shape(const struct node_label *node) {
    for (int d = 0; d < COUNT(node->shape); d++) {
        printf("%s%" PRId64, d ? ", " : "[", node->shape[d]);
    }
    putchar(']');
}

static void print_node(const struct node_label *node) {
    printf("%s \"%s\" ", node->op, node->name);
    print_shape(node);
}

void report_begin(const struct report *report) {
    const struct options *options = report->options;
    if (options->json) {
        return;
    }
    progress_clear();
    printf("model     %s\ndevice    %s: %s", options->model, report->devices->names, description_of(report->devices));
    if (report->devices->numerics_version) {
        printf(", numerics version %d%s", report->devices->numerics_version,
               ls_knobs()->batch_invariant ? "" : ", BATCH_INVARIANT off");
    }
    if (options->lora) {
        printf("\nadapter   %s", options->lora);
    }
    if (options->mmproj) {
        printf("\nencoder   %s, on %s", options->mmproj, ls_llama.ggml_backend_dev_name(report->media.encoder.device));
    }
    printf("\nsettings  cache %s/%s, flash attention %s, depth %d, seed %" PRIu32 "%s", options->cache_type_k,
           options->cache_type_v, options->flash_attention ? "on" : "off", options->depth, options->seed,
           options->quick ? ", quick" : "");
    if (options->context) {
        printf(", context %d", options->context);
    }
    if (options->gpu_layers >= 0) {
        printf(", GPU layers %d", options->gpu_layers);
    }
    if (options->moe_cache) {
        printf(", expert cache %d MiB, CPU share %g", options->moe_cache, options->moe_cache_cpu_share);
    }
    puts(options->cpu_moe ? ", experts in host memory\n" : "\n");
    printf("%-*s %5s %10s %15s\n", name_width(report), "schedule", "rows", "differing", "max difference");
    fflush(stdout);
}

void report_row(const struct report *report, const struct comparison *row) {
    if (report->options->json) {
        return;
    }
    progress_clear();
    printf("%-*s %5d %10d %15.3g  %s", name_width(report), row->name, row->rows, row->differing, row->max_difference,
           verdict_of(row));
    printf(row->skipped ? " (%s)\n" : "\n", why_skipped);
    fflush(stdout);
}

static void print_divergence(const struct divergence *divergence) {
    printf("first divergence: %s, position %d: ", divergence->comparison->name, divergence->position);
    if (divergence->result == TRACE_ENCODER) {
        puts("the encoder gave other embeddings");
        return;
    }
    if (divergence->result == TRACE_NOTHING) {
        puts("not seen again in a replay; suspect a race, graph replay or stale memory");
        return;
    }
    if (divergence->result == TRACE_LAYER) {
        fputs("no op differs when run alone; suspect a fusion in the layer that ends with ", stdout);
    }
    print_node(&divergence->node);
    puts(divergence->is_behind_medium ? "; the tokens of an image or a sound before it are not traced" : "");
}

static void end_table(const struct report *report) {
    int differing = 0;
    int skipped = 0;
    for (int i = 0; i < report->row_count; i++) {
        differing += report->rows[i].differing > 0;
        skipped += report->rows[i].skipped;
    }
    printf("\nlogits hash: %.*s\n", CHAIN_HASH_DIGITS, report->hash.text);
    for (const struct probed_medium *each = report->media.list; each < report->media.list + report->media.count;
         each++) {
        printf("%s hash: %.*s (%d tokens)\n", each->medium.name, CHAIN_HASH_DIGITS, each->hash.text, each->medium.rows);
    }
    for (int i = 0; i < report->placement.stray_count; i++) {
        fputs("off the device, and so outside the guarantee: ", stdout);
        print_node(&report->placement.strays[i]);
        putchar('\n');
    }
    if (report->placement.nodes_seen > 0 && report->placement.stray_count == 0) {
        printf("every node but the input embedding%s ran on %s%s\n",
               report->placement.has_exact_moves ? " and exact moves in host memory" : "", report->devices->names,
               report->options->mmproj ? " or the encoder's device" : "");
    }
    if (differing == 0) {
        const bool is_partial = report->options->has_projector && !report->options->mmproj;
        const bool may_vary = report->devices->numerics_version && !ls_knobs()->batch_invariant;
        printf("%s: %d of %d schedules give the bits of one-token decoding%s%s%s\n", is_partial ? "TEXT ONLY" : "PASS",
               report->row_count - skipped, report->row_count, skipped ? "; the rest were skipped" : "",
               is_partial ? "; images and sound were not probed" : "",
               may_vary ? "; BATCH_INVARIANT is off, so on a GPU larger batches may not" : "");
        return;
    }
    print_divergence(&report->divergence);
    printf("FAIL: %d of %d schedules differ from one-token decoding%s\n", differing, report->row_count,
           report->devices->numerics_version && !ls_knobs()->batch_invariant ? " (BATCH_INVARIANT is off)" : "");
}

static json_object *node_as_json(const struct node_label *node) {
    json_object *shape = json_made(json_object_new_array());
    for (int d = 0; d < COUNT(node->shape); d++) {
        json_append(shape, json_whole(node->shape[d]));
    }
    json_object *object = json_made(json_object_new_object());
    json_set(object, "op", json_text(node->op));
    json_set(object, "tensor", json_text(node->name));
    json_set(object, "shape", shape);
    return object;
}

static json_object *row_as_json(const struct comparison *row) {
    json_object *object = json_made(json_object_new_object());
    json_set(object, "name", json_text(row->name));
    json_set(object, "result", json_text(verdict_of(row)));
    if (row->skipped) {
        json_set(object, "reason", json_text(why_skipped));
    }
    json_set(object, "rows", json_whole(row->rows));
    json_set(object, "differing", json_whole(row->differing));
    json_set(object, "max_difference", isfinite(row->max_difference) ? json_fraction(row->max_difference, 9) : NULL);
    return object;
}

static json_object *divergence_as_json(const struct divergence *divergence) {
    static const char *const results[] = {
        [TRACE_NOTHING] = "nothing", [TRACE_OP] = "op", [TRACE_LAYER] = "layer", [TRACE_ENCODER] = "encoder"};
    json_object *object = json_made(json_object_new_object());
    json_set(object, "schedule", json_text(divergence->comparison->name));
    json_set(object, "found", json_text(results[divergence->result]));
    json_set(object, "position", json_whole(divergence->position));
    json_set(object, "node", *divergence->node.op ? node_as_json(&divergence->node) : NULL);
    return object;
}

static json_object *hash_as_json(const struct digest *hash) {
    char text[CHAIN_HASH_DIGITS + 1];
    snprintf(text, sizeof text, "%.*s", CHAIN_HASH_DIGITS, hash->text);
    return json_text(text);
}

static json_object *media_as_json(const struct media *media) {
    json_object *list = json_made(json_object_new_array());
    for (int i = 0; i < media->count; i++) {
        json_object *object = json_made(json_object_new_object());
        json_set(object, "name", json_text(media->list[i].medium.name));
        json_set(object, "tokens", json_whole(media->list[i].medium.rows));
        json_set(object, "hash", hash_as_json(&media->list[i].hash));
        json_append(list, object);
    }
    return list;
}

static json_object *setup_as_json(const struct options *options, const struct devices *devices) {
    json_object *object = json_made(json_object_new_object());
    json_set(object, "model", json_text(options->model));
    if (options->lora) {
        json_set(object, "lora", json_text(options->lora));
    }
    if (options->mmproj) {
        json_set(object, "mmproj", json_text(options->mmproj));
    }
    json_set(object, "device", json_text(devices->names));
    json_set(object, "description", json_text(description_of(devices)));
    json_set(object, "numerics_version", devices->numerics_version ? json_whole(devices->numerics_version) : NULL);
    if (devices->numerics_version && !ls_knobs()->batch_invariant) {
        json_set(object, "batch_invariant", json_flag(false));
    }
    json_set(object, "cache_type_k", json_text(options->cache_type_k));
    json_set(object, "cache_type_v", json_text(options->cache_type_v));
    json_set(object, "flash_attn", json_flag(options->flash_attention));
    json_set(object, "gpu_layers", options->gpu_layers >= 0 ? json_whole(options->gpu_layers) : NULL);
    json_set(object, "cpu_moe", json_flag(options->cpu_moe));
    if (options->moe_cache) {
        json_set(object, "moe_cache", json_whole(options->moe_cache));
        json_set(object, "moe_cache_cpu_share", json_fraction(options->moe_cache_cpu_share, FRACTION_DIGITS));
    }
    if (options->context) {
        json_set(object, "context", json_whole(options->context));
    }
    json_set(object, "depth", json_whole(options->depth));
    json_set(object, "seed", json_whole(options->seed));
    json_set(object, "quick", json_flag(options->quick));
    return object;
}

static void print_json(const struct report *report) {
    json_object *rows = json_made(json_object_new_array());
    json_object *strays = json_made(json_object_new_array());
    for (int i = 0; i < report->row_count; i++) {
        json_append(rows, row_as_json(&report->rows[i]));
    }
    for (int i = 0; i < report->placement.stray_count; i++) {
        json_append(strays, node_as_json(&report->placement.strays[i]));
    }
    json_object *root = setup_as_json(report->options, report->devices);
    json_set(root, "schedules", rows);
    json_set(root, "hash", hash_as_json(&report->hash));
    if (report->options->mmproj) {
        json_set(root, "media", media_as_json(&report->media));
    }
    json_set(root, "off_device", strays);
    json_set(root, "divergence", report->divergence.comparison ? divergence_as_json(&report->divergence) : NULL);
    json_set(root, "pass", json_flag(!report->divergence.comparison));
    char *text = json_by_lines(root);
    fputs(text, stdout);
    free(text);
    json_object_put(root);
}

void report_end(const struct report *report) {
    progress_clear();
    if (report->options->json) {
        print_json(report);
    } else {
        end_table(report);
    }
    flush_output("the report");
}
