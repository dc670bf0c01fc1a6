/* One backend in one host, timed through libllama. tools/bench keeps one of these alive for each arm.
 *
 *     lockstep-timer HOST plugin|peer|cpu LIBRARY [MODEL GPU_LAYERS CPU_MOE [ENCODER]]
 *
 * Without a model it describes the device. With one, it answers each line of its input with a line of JSON:
 *
 *     open SEQUENCES DEPTH CELLS CACHE_TYPE THREADS EXPERT_CACHE_MIB DRAFTS    a context, in place of the last
 *     steps WIDTH OUTPUTS STEPS WARM_UP REPETITIONS                            see steps.h
 *     drafts TOKENS DRAFTS ACCEPTED_PERCENT                                    see drafts.h
 *     strays                               closes the context, and lists the ops that run off the device
 *
 * With an encoder the requests are open, with no arguments, strays, and:
 *
 *     encode WARM_UP REPETITIONS           see encoding.h */
#include "cli/common/json.h"
#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "cli/host/placement.h"
#include "tools/timer/drafts.h"
#include "tools/timer/encoding.h"
#include "tools/timer/peer.h"
#include "tools/timer/steps.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 1 << 24 };

/* Seconds from the start of the process, and of loading the model, count only towards the first context. */
static double process_start, load_start;

static int number(const char *text, int least, int most) {
    char *end = NULL;
    const long value = text ? strtol(text, &end, 10) : 0;
    if (!text || end == text || *end || value < least || value > most) {
        fail("expected a number from %d to %d, not \"%s\"", least, most, text ? text : "");
    }
    return (int)value;
}

static int next_number(char **words, int least, int most) {
    return number(strsep(words, " \n"), least, most);
}

static void print_json(json_object *object) {
    puts(json_object_to_json_string(object));
    json_object_put(object);
}

static void describe(void *device) {
    struct feature {
        const char *name, *value;
    };
    void *registry = ls_llama.ggml_backend_dev_backend_reg(device);
    const struct feature *(*features)(void *) =
        (const struct feature *(*)(void *))ls_llama.ggml_backend_reg_get_proc_address(registry,
                                                                                      "ggml_backend_get_features");
    size_t available = 0;
    size_t total = 0;
    ls_llama.ggml_backend_dev_memory(device, &available, &total);
    json_object *names = json_made(json_object_new_array());
    const struct feature *list = features ? features(registry) : NULL;
    for (int i = 0; list && list[i].name; i++) {
        json_append(names, json_text(list[i].name));
    }
    json_object *object = json_made(json_object_new_object());
    json_set(object, "device", json_text(ls_llama.ggml_backend_dev_description(device)));
    json_set(object, "ggml", json_text(ls_llama.ggml_version()));
    json_set(object, "free_bytes", json_whole((int64_t)available));
    json_set(object, "features", names);
    print_json(object);
}

static void open_track(struct track *track, struct model *model, char **words) {
    session_close(&track->session);
    *track = (struct track){.session.model = model, .sequences = next_number(words, 1, MAX_BATCH)};
    track->session.depth = next_number(words, 0, MOST);
    track->cells = next_number(words, 1, MOST);
    model->cache_type_k = model->cache_type_v = next_number(words, 0, LS_LLAMA_LAST_CACHE_TYPE);
    struct ls_llama_context_params params = session_params(model);
    params.n_seq_max = track->sequences;
    params.n_ctx = (uint32_t)track->sequences * track->cells;
    params.n_threads = params.n_threads_batch = next_number(words, 1, MOST);
    params.moe_cache_size = (size_t)next_number(words, 0, MOST) << 20;
    if (params.moe_cache_size > 0 && !ls_llama_context_has("moe_cache_size")) {
        fail("this host has no expert cache");
    }
    const int drafts = next_number(words, 0, MOST_DRAFTS);
    params.n_rs_seq = model->is_recurrent ? drafts : 0;
    session_open(&track->session, &params);
    const double opened = seconds_now();
    track_step(track, 1, 1);
    printf("{");
    if (load_start > 0) {
        printf("\"load_seconds\": %g, \"ready_seconds\": %g", opened - load_start, seconds_now() - process_start);
    }
    printf("}\n");
    load_start = 0;
    ls_llama.llama_memory_clear(track->session.memory, false);
    track->position = 0;
}

static void list_strays(const struct model *model) {
    static struct placement placement;
    struct medium media[MEDIUM_KINDS];
    if (model->options->mmproj) {
        placement_check_encoder(model, &placement, media);
    } else {
        placement_check(model, &placement);
    }
    json_object *ops = json_made(json_object_new_array());
    for (int i = 0; i < placement.stray_count; i++) {
        json_append(ops, json_text(placement.strays[i].op));
    }
    json_object *object = json_made(json_object_new_object());
    json_set(object, "strays", ops);
    print_json(object);
}

static void answer(struct track *track, struct model *model, char *words) {
    const char *request = strsep(&words, " \n");
    if (strcmp(request, "open") == 0) {
        open_track(track, model, &words);
    } else if (strcmp(request, "strays") == 0) {
        session_close(&track->session);
        list_strays(model);
    } else if (strcmp(request, "steps") == 0 && track->session.context) {
        struct work work = {.width = next_number(&words, 1, track->cells)};
        work.outputs = next_number(&words, 1, work.width);
        work.steps = next_number(&words, 1, track->cells / work.width);
        work.warm_up = next_number(&words, 0, MOST);
        work.repetitions = next_number(&words, 1, MOST);
        steps_time(track, &work);
    } else if (strcmp(request, "drafts") == 0 && track->session.context) {
        const int tokens = next_number(&words, 1, MOST_TOKENS);
        const int drafts = next_number(&words, 1, MOST_DRAFTS);
        drafts_time(track, tokens, drafts, next_number(&words, 0, 100) / 100.0);
    } else {
        fail("\"%s\" is no request, or needs an open context", request);
    }
}

static void answer_for_encoder(struct encoding *encoding, const struct model *model, char *words) {
    const char *request = strsep(&words, " \n");
    if (strcmp(request, "open") == 0) {
        encoding_open(encoding, model);
        puts("{}");
    } else if (strcmp(request, "strays") == 0) {
        encoding_close(encoding);
        list_strays(model);
    } else if (strcmp(request, "encode") == 0 && encoding->encoder.handle) {
        const int warm_up = next_number(&words, 0, MOST);
        encoding_time(encoding, warm_up, next_number(&words, 1, MOST));
    } else {
        fail("\"%s\" is no request, or needs an open encoder", request);
    }
}

static void serve(const struct options *options, const struct devices *devices) {
    model_check_files(options);
    load_start = seconds_now();
    struct model model = model_load(options, devices);
    struct track track = {0};
    struct encoding encoding = {0};
    char line[256];
    while (fgets(line, sizeof line, stdin)) {
        if (options->mmproj) {
            answer_for_encoder(&encoding, &model, line);
        } else {
            answer(&track, &model, line);
        }
        flush_output("an answer");
    }
    encoding_close(&encoding);
    session_close(&track.session);
    ls_llama.llama_model_free(model.handle);
}

int main(int argc, char **argv) {
    process_start = seconds_now();
    if ((argc != 4 && argc != 7 && argc != 8) || !is_one_of(argv[2], "plugin peer cpu")) {
        fail("usage: lockstep-timer HOST plugin|peer|cpu LIBRARY [MODEL GPU_LAYERS CPU_MOE [ENCODER]]; tools/bench "
             "runs it");
    }
    struct options options = options_parse((char *[]){argv[0], "probe", "--", argc > 4 ? argv[4] : "", NULL});
    const bool is_plugin = strcmp(argv[2], "plugin") == 0;
    const char *name = is_plugin ? "LOCKSTEP0" : "CPU";
    options.host = argv[1];
    options.plugin = is_plugin ? argv[3] : NULL;
    options.devices = name;
    if (strcmp(argv[2], "peer") == 0) {
        name = peer_open(&options, argv[3]);
    } else {
        host_open(&options);
    }
    struct devices devices;
    devices_start(name, &devices);
    host_require_models();
    if (argc == 4) {
        describe(devices.list[0]);
        flush_output("the device's description");
    } else {
        options.gpu_layers = number(argv[5], -1, MOST);
        options.cpu_moe = number(argv[6], 0, 1);
        options.mmproj = argv[7];
        serve(&options, &devices);
    }
    return 0;
}
