#include "cli/receipts/receipt.h"

#include "cli/common/util.h"

#include <stdlib.h>
#include <string.h>

static json_object *files_as_json(const struct fingerprints *files) {
    json_object *list = json_made(json_object_new_array());
    for (int i = 0; i < files->count; i++) {
        json_object *file = json_made(json_object_new_object());
        json_set(file, "bytes", json_whole(files->list[i].bytes));
        json_set(file, "sha256", json_text(files->list[i].sha256.text));
        json_append(list, file);
    }
    return list;
}

/* Version 1 has no key for the limit on the steps: its context is just what the prompt and that limit need. */
static int version_of(const struct receipt *receipt) {
    return receipt->context == receipt->prompt.count + receipt->most_steps ? 1 : 2;
}

static json_object *settings_as_json(const struct receipt *receipt) {
    json_object *settings = json_made(json_object_new_object());
    json_set(settings, "cache_type_k", json_text(receipt->cache_type_k));
    json_set(settings, "cache_type_v", json_text(receipt->cache_type_v));
    json_set(settings, "flash_attn", json_flag(receipt->flash_attention));
    json_set(settings, "context", json_whole(receipt->context));
    if (version_of(receipt) > 1) {
        json_set(settings, "tokens", json_whole(receipt->most_steps));
    }
    return settings;
}

static json_object *sampling_as_json(const struct sampling *sampling) {
    json_object *object = json_made(json_object_new_object());
    json_set(object, "method", json_text(sampling->temperature == 0 ? "greedy" : "seeded"));
    if (sampling->temperature != 0) {
        json_set(object, "seed", json_whole(sampling->seed));
        json_set(object, "temperature", json_fraction(sampling->temperature, FRACTION_DIGITS));
        json_set(object, "top_k", json_whole(sampling->top_k));
        json_set(object, "top_p", json_fraction(sampling->top_p, FRACTION_DIGITS));
    }
    return object;
}

static json_object *claims_as_json(const struct receipt *receipt) {
    json_object *prompt = json_made(json_object_new_array());
    json_object *steps = json_made(json_object_new_array());
    for (int i = 0; i < receipt->prompt.count; i++) {
        json_append(prompt, json_whole(receipt->prompt.ids[i]));
    }
    for (int i = 0; i < receipt->step_count; i++) {
        json_object *step = json_made(json_object_new_object());
        json_set(step, "token", json_whole(receipt->steps[i].token));
        json_set(step, "logits_sha256", json_text(receipt->steps[i].logits.text));
        json_append(steps, step);
    }
    json_object *claims = json_made(json_object_new_object());
    json_set(claims, "format", json_text(RECEIPT_FORMAT));
    json_set(claims, "version", json_whole(version_of(receipt)));
    json_set(claims, "numerics_version", json_whole(receipt->numerics_version));
    json_set(claims, "family", json_text(receipt->family));
    json_set(claims, "model", files_as_json(&receipt->model));
    json_set(claims, "adapters", files_as_json(&receipt->adapters));
    json_set(claims, "settings", settings_as_json(receipt));
    json_set(claims, "sampling", sampling_as_json(&receipt->sampling));
    json_set(claims, "prompt", prompt);
    json_set(claims, "steps", steps);
    return claims;
}

struct digest receipt_digest(const struct receipt *receipt) {
    json_object *claims = claims_as_json(receipt);
    char *text = json_canonical(claims);
    const struct digest digest = digest_of(text, strlen(text));
    free(text);
    json_object_put(claims);
    return digest;
}

char *receipt_text(const struct receipt *receipt) {
    const struct digest digest = receipt_digest(receipt);
    json_object *root = claims_as_json(receipt);
    json_set(root, "digest", json_text(digest.text));
    json_set(root, "notes", json_object_get(receipt->notes));
    char *text = json_by_lines(root);
    json_object_put(root);
    return text;
}
