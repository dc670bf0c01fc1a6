/* What the registry and a device say about themselves. */
#include "tests/backend/scenarios/chain.h"

#include <string.h>

void describe_registry(const struct stage *stage) {
    for (size_t i = 0; i < ggml_backend_reg_dev_count(stage->reg); i++) {
        ggml_backend_dev_t device = ggml_backend_reg_dev_get(stage->reg, i);
        if (ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_GPU) {
            printf("%s=%s\n", ggml_backend_dev_name(device), ggml_backend_dev_description(device));
        }
    }
    const ggml_backend_get_features_t features =
        (ggml_backend_get_features_t)ggml_backend_reg_get_proc_address(stage->reg, "ggml_backend_get_features");
    for (const struct ggml_backend_feature *f = features ? features(stage->reg) : NULL; f && f->name; f++) {
        printf("%s=%s\n", f->name, f->value);
    }
}

static void check_registry(ggml_backend_reg_t reg) {
    EXPECT(strcmp(ggml_backend_reg_name(reg), "Lockstep") == 0);
    EXPECT(host_numerics_version(reg) > 0);
    EXPECT(host_reference_device(reg) && host_is_reference(host_reference_device(reg)));
    EXPECT(!ggml_backend_reg_get_proc_address(reg, "ggml_backend_split_buffer_type"));
    const size_t last = ggml_backend_reg_dev_count(reg) - 1;
    EXPECT(strcmp(ggml_backend_dev_name(ggml_backend_reg_dev_get(reg, last)), "LOCKSTEP_CPU") == 0);
    EXPECT(ggml_backend_dev_type(ggml_backend_reg_dev_get(reg, last)) == GGML_BACKEND_DEVICE_TYPE_ACCEL);
    for (size_t i = 0; i < last; i++) {
        char name[32];
        snprintf(name, sizeof name, "LOCKSTEP%zu", i);
        EXPECT(strcmp(ggml_backend_dev_name(ggml_backend_reg_dev_get(reg, i)), name) == 0);
    }
}

/* With no ACCEL backend before it, the device takes a product of any number of tokens, and the embedding lookup stays with its table. */
static void check_offload(ggml_backend_dev_t device) {
    struct ggml_context *ctx = host_context(32);
    tensor *w = ggml_new_tensor_2d(ctx, GGML_TYPE_Q4_K, 256, 64);
    for (int64_t tokens = 1; tokens <= 4096; tokens *= 8) {
        EXPECT(ggml_backend_dev_offload_op(device,
                                           ggml_mul_mat(ctx, w, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 256, tokens))));
        EXPECT(!ggml_backend_dev_offload_op(device,
                                            ggml_get_rows(ctx, w, ggml_new_tensor_1d(ctx, GGML_TYPE_I32, tokens))));
    }
    ggml_free(ctx);
}

void check_device(const struct stage *stage) {
    ggml_backend_dev_t device = stage->device;
    check_registry(stage->reg);
    check_offload(device);
    struct ggml_backend_dev_props props;
    ggml_backend_dev_get_props(device, &props);
    EXPECT(strcmp(props.name, ggml_backend_dev_name(device)) == 0);
    EXPECT(strcmp(props.description, ggml_backend_dev_description(device)) == 0);
    EXPECT(props.type == GGML_BACKEND_DEVICE_TYPE_GPU && ggml_backend_dev_type(device) == props.type);
    EXPECT(props.memory_free > 0 && props.memory_free <= props.memory_total);
    EXPECT(props.caps.async && props.caps.events && props.caps.host_buffer);
    EXPECT(!stage->on_gpu || !props.caps.buffer_from_host_ptr);
    EXPECT(ggml_backend_dev_backend_reg(device) == stage->reg && ggml_backend_get_device(stage->backend) == device);

    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device);
    EXPECT(!ggml_backend_buft_is_host(type)); /* or the host's CPU backend would take over work on it */
    EXPECT(ggml_backend_buft_get_device(type) == device);
    EXPECT(ggml_backend_dev_supports_buft(device, type));
    EXPECT(!ggml_backend_dev_supports_buft(device, ggml_backend_cpu_buffer_type()));
}

/* Declines two ops, one of them for two reasons, each of those several times. */
void check_declines(const struct stage *stage) {
    struct ggml_context *ctx = host_context(32);
    tensor *node = NULL;
    for (int64_t tokens = 1; tokens <= 512; tokens *= 8) {
        tensor *x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 256, tokens);
        tensor *unknown_type = ggml_mul_mat(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_Q8_K, 256, 16), x);
        tensor *unknown_parameter = ggml_mul_mat(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 256, 16), x);
        unknown_parameter->op_params[COUNT(unknown_parameter->op_params) - 1] = 1;
        node = ggml_silu_back(ctx, x, x);
        EXPECT(!ggml_backend_supports_op(stage->backend, unknown_type));
        EXPECT(!ggml_backend_supports_op(stage->backend, unknown_parameter));
        EXPECT(!ggml_backend_supports_op(stage->backend, node));
    }
    /* A host that sends such a node anyway gets an error, not a wrong result. */
    struct ggml_cgraph *graph = graph_of(ctx, node);
    ggml_backend_buffer_t buffer = place_all(ctx, ggml_backend_dev_buffer_type(stage->device));
    EXPECT(ggml_backend_graph_compute(stage->backend, graph) == GGML_STATUS_FAILED);
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);

    struct chain chain = chain_new(stage->device, 3, 1);
    chain_run(&chain, stage->backend, "after a declined node");
    chain_free(&chain);
}
