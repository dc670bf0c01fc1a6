/* expert_block, as the kernels of its nodes in their order. */
#include "kernels/cpu/runtime.h"

static struct ls_experts experts_of(const struct ls_expert_block_args *args, const struct ls_expert_product *product) {
    const struct ls_route_args *route = &args->route;
    const struct ls_experts shared = {.ne = {1, route->tokens, 1}, .stacks = {1, 1}};
    const struct ls_experts routed = {.ids = (const char *)route->ids,
                                      .id_nb = {sizeof *route->ids, route->id_stride * (int64_t)sizeof *route->ids},
                                      .ne = {route->used, route->tokens, 1},
                                      .stacks = {route->experts, 1}};
    return product->is_shared ? shared : routed;
}

static int multiply(const struct ls_expert_block_args *args, const struct ls_expert_product *product,
                    const struct ls_launch_config *how) {
    const bool is_down = ls_is_down(product);
    const struct ls_experts experts = experts_of(args, product);
    float *hidden = (float *)(how->scratch + product->hidden_at);
    float *up = (float *)(how->scratch + args->up_at);
    const int64_t row = product->k * (int64_t)sizeof(float);
    const int64_t choices = is_down ? experts.ne[0] : 1;
    struct ls_matmul_args matmul = {
        .activations = {.x = {.data = is_down ? (char *)hidden : args->router.norm.dst.data,
                              .ne = {product->k, choices, args->route.tokens, 1},
                              .nb = {sizeof(float), row, choices * row, args->route.tokens * choices * row}}},
        .experts = experts,
        .codebooks = args->codebooks,
        .part_count = is_down ? 1 : 2,
        .gate = product->gate,
        .k = product->k,
        .tokens = ls_product_columns(args, product),
        .refining_peak = product->refining_peak};
    float *const results[] = {is_down ? product->dst : hidden, product->biases[0] ? up : NULL};
    for (int part = 0; part < matmul.part_count; part++) {
        matmul.parts[part] = (struct ls_matmul_part){.weights = product->weights[part],
                                                     .dst = results[part],
                                                     .row_bytes = product->row_bytes,
                                                     .rows = product->rows,
                                                     .type = product->type};
    }
    struct ls_launch_config behind = *how;
    behind.scratch += args->matmul_at;
    const int code = LS_VARIANT(matmul)(&matmul, &behind);
    if (code || !product->biases[0]) {
        return code;
    }
    const struct ls_biased_unit_args unit = {.dst = hidden,
                                             .gate = hidden,
                                             .up = up,
                                             .biases = {{product->biases[0], experts}, {product->biases[1], experts}},
                                             .length = product->rows,
                                             .steepness = product->steepness,
                                             .limit = product->limit};
    return LS_VARIANT(biased_unit)(&unit, how);
}

int LS_VARIANT(expert_block)(const struct ls_expert_block_args *args, const struct ls_launch_config *how) {
    struct ls_expert_block_args placed = ls_place_expert_block(args, how->scratch);
    if (args->addend) {
        const float *x = (const float *)args->router.norm.rows.x.data;
        for (int64_t i = 0; i < args->route.tokens * args->products[0].k; i++) {
            args->residual[i] = ls_canonical(x[i] + args->addend[i]);
        }
        placed.router.norm.rows.x.data = (char *)args->residual;
    }
    int code = LS_VARIANT(router)(&placed.router, how);
    code = code ? code : LS_VARIANT(route)(&placed.route, how);
    for (int is_shared = 0; is_shared < 2; is_shared++) {
        for (int i = 0; i < placed.product_count && !code; i++) {
            code = placed.products[i].is_shared == is_shared ? multiply(&placed, &placed.products[i], how) : 0;
        }
    }
    return code;
}
