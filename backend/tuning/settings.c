#include "backend/tuning/settings.h"

#include <stdio.h>

enum { NARROWEST = 8, MICRO_BATCH = 512 };
_Static_assert((int)LS_MOST_CANDIDATES < LS_MOST_OPTIONS, "a setting holds every candidate");

#define WEIGHT_TYPE(name, host, ...) {LS_##name, host},
static const struct {
    int type;
    const char *name;
} weight_types[] = {LS_MATMUL_TYPES(WEIGHT_TYPE)};
enum { TILE_SETTINGS = sizeof weight_types / sizeof weight_types[0] * LS_MATMUL_WIDTHS };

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
    if (number >= TILE_SETTINGS) {
        return false;
    }
    *setting = (struct ls_setting){.count = 1, .options = {{"built-in", true}}};
    describe_tiles(target, number, setting);
    return true;
}

void ls_choose_option(struct ls_target *target, int number, int option) {
    target->tuned[weight_types[number / LS_MATMUL_WIDTHS].type][number % LS_MATMUL_WIDTHS] = (uint8_t)option;
}
