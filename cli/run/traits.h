/* What run needs to know of a model to tell which of the host's faults it meets. */
#ifndef LS_CLI_TRAITS_H
#define LS_CLI_TRAITS_H

#include "cli/run/sources.h"

struct traits {
    bool is_assumed;   /* the file is not at hand, so the rest is the worst case */
    bool is_recurrent; /* in all layers or in some */
    bool has_window;   /* its cache forgets the tokens outside a sliding window */
    bool has_experts;
    bool is_encoder;       /* it has no cache */
    bool pools_all_tokens; /* by default, its embedding needs more than the last token */
    bool pools_last_token;
    bool has_longrope;
    long original_context; /* LongRoPE takes the long factors for a larger one; 0 if it is not known */
    long trained_context;
    bool has_joint_images;     /* it encodes images whose tokens attend to one another */
    long image_tokens;         /* of each of those, or 0 if that varies */
    const char *graph_warning; /* if llama.cpp's graph for it varies with the batch or the cache */
};

/* Reads the file with the ggml library at that path. A file that is no model has no traits: the tool refuses it. */
struct traits traits_of(struct source source, const char *ggml_library);

#endif
