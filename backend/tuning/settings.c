#include "backend/tuning/settings.h"

#include <stddef.h>
#include <stdio.h>

enum { NARROWEST = 8, MICRO_BATCH = 512 };
_Static_assert((int)LS_MOST_CANDIDATES < LS_MOST_OPTIONS, "a setting holds every candidate");

/* The settings that are one figure in struct ls_target. They come first, since decoding matters most. */
#define FIELD(name) offsetof(struct ls_target, name)
static const struct figure {
    const char *name;
    size_t field;
    bool is_attention;
    int tokens[2];
    struct value {
        const char *name;
        int number;
    } values[LS_MOST_OPTIONS];
} figures[] = {
    /* clang-format off */
    {"gemv/loader",      FIELD(gemv.loader),      false, {1, 4},
     {{"plain", 1 + LS_PLAIN_LOADS}, {"cp.async", 1 + LS_CP_ASYNC}, {"tma", 1 + LS_TMA}}},
    {"gemv/blocks",      FIELD(gemv.blocks),      false, {1, 4}, {{"1", 1}, {"2", 2}}},
    {"gemv/in-flight",   FIELD(gemv.flying_kib),  false, {1, 4}, {{"16KiB", 16}, {"36KiB", 36}, {"64KiB", 64}, {"256KiB", 256}}},
    {"gemv/converts",    FIELD(gemv.converted),   false, {1, 1}, {{"k<=256", 1}, {"k<=4096", 16}, {"k<=8192", 32}, {"any", INT32_MAX}}},
    {"attention/blocks", FIELD(attention_blocks), true,  {1, 4}, {{"1", 1}, {"2", 2}}},
    {"attention/rows",   FIELD(attention_rows),   true,  {16, MICRO_BATCH}, {{"16", 16}, {"32", 32}}},
    /* clang-format on */
};
enum { FIGURES = sizeof figures / sizeof figures[0] };

#define WEIGHT_TYPE(name, host, ...) {LS_##name, host},
static const struct {
    int type;
    const char *name;
} weight_types[] = {LS_MATMUL_TYPES(WEIGHT_TYPE)};
enum { TILE_SETTINGS = sizeof weight_types / sizeof weight_types[0] * LS_MATMUL_WIDTHS };

static void describe_figure(const struct ls_target *target, const struct figure *figure, struct ls_setting *setting) {
    const int in_force = *(const int *)((const char *)target + figure->field);
    const int most = figure->field == FIELD(gemv.loader) ? 1 + ls_table_loader(target->table) : INT32_MAX;
    snprintf(setting->name, sizeof setting->name, "%s", figure->name);
    setting->is_attention = figure->is_attention;
    memcpy(setting->tokens, figure->tokens, sizeof setting->tokens);
    for (const struct value *value = figure->values; value->name && value->number <= most; value++) {
        setting->chosen = value->number == in_force ? setting->count : setting->chosen;
        struct ls_option *option = &setting->options[setting->count++];
        snprintf(option->name, sizeof option->name, "%s", value->name);
        option->is_worth_timing = true;
    }
}

static void describe_tiles(const struct ls_target *target, int number, struct ls_setting *setting) {
    const int type = weight_types[number / LS_MATMUL_WIDTHS].type;
    const int width = number % LS_MATMUL_WIDTHS;
    const bool is_widest = width == LS_MATMUL_WIDTHS - 1;
    const int most = NARROWEST << width;
    const int fewest = width ? most / 2 + 1 : 1;
    setting->type = weight_types[number / LS_MATMUL_WIDTHS].name;
    setting->tokens[0] = is_widest ? most : fewest;
    setting->tokens[1] = is_widest ? MICRO_BATCH : most;
    setting->chosen = target->tuned[type][width];
    snprintf(setting->name, sizeof setting->name, is_widest ? "%s/%d+" : "%s/%d-%d", setting->type, fewest, most);
    for (const struct ls_tile *tile = ls_matmul_candidates(target->table); tile->tokens; tile++) {
        struct ls_option *option = &setting->options[setting->count++];
        snprintf(option->name, sizeof option->name, "%s-%dx%d-%d", ls_tile_kernel_name(tile->kernel), tile->rows,
                 tile->tokens, tile->most_stages);
        option->is_worth_timing = ls_is_candidate_for(target->table, *tile, type, width);
    }
}

bool ls_setting_of(const struct ls_target *target, int number, struct ls_setting *setting) {
    if (number >= FIGURES + TILE_SETTINGS) {
        return false;
    }
    *setting = (struct ls_setting){.count = 1, .options = {{"built-in", true}}};
    if (number < FIGURES) {
        describe_figure(target, &figures[number], setting);
    } else {
        describe_tiles(target, number - FIGURES, setting);
    }
    return true;
}

void ls_choose_option(struct ls_target *target, int number, int option) {
    if (number < FIGURES) {
        *(int *)((char *)target + figures[number].field) = option ? figures[number].values[option - 1].number : 0;
        return;
    }
    number -= FIGURES;
    target->tuned[weight_types[number / LS_MATMUL_WIDTHS].type][number % LS_MATMUL_WIDTHS] = (uint8_t)option;
}
