#include "compat/tiles/cards.h"

#include "env/log.h"

#include <stdio.h>
#include <stdlib.h>

enum { OLDEST = 75 };

/* CUDA's own choice: the latest binary of the card's major version that is not later than the card. */
bool ls_find_code(struct ls_card *card, const struct ls_code *built, int ordinal, const char *name) {
    char held[128] = "";
    card->code = (struct ls_code){0, 0};
    for (const struct ls_code *code = built; code->binary; code++) {
        const bool runs = code->source == 90
                              ? card->capability == 90
                              : code->binary / 10 == card->capability / 10 && code->binary <= card->capability;
        if (runs && code->binary > card->code.binary) {
            card->code = *code;
        }
        snprintf(held + strlen(held), sizeof held - strlen(held), "%ssm_%d", *held ? ", " : "", code->binary);
    }
    if (card->code.binary) {
        return true;
    }
    char why[256] = "Lockstep needs 7.5 or later";
    if (card->capability >= OLDEST) {
        snprintf(why, sizeof why, "this build has code for %s only. Build with -DLOCKSTEP_CUDA_ARCHITECTURES=%d", held,
                 card->capability);
    }
    ls_log(LS_LOG_WARN, "GPU %d, %s, has compute capability %d.%d and is left out: %s.", ordinal, name,
           card->capability / 10, card->capability % 10, why);
    return false;
}

const char *ls_table_name(int table) {
#define TABLE_NAME(table, kib) #table,
    static const char *const names[] = {LS_TILE_TABLES(TABLE_NAME)};
    return names[table];
}

static bool can_run(const struct ls_card *card, int table) {
    return ls_table_shared(table) <= card->shared && (ls_has_wgmma(card) || table != LS_TABLE_sm_90);
}

int ls_table_for(const struct ls_card *card, const char *name) {
    const int architecture = card->code.source == card->code.binary ? card->capability : card->code.source;
    int own = LS_TABLE_COUNT - 1;
    while (own > 0 && (strtol(ls_table_name(own) + strlen("sm_"), NULL, 10) > architecture || !can_run(card, own))) {
        own--;
    }
    const int named = ls_knobs()->tiles - 1;
    if (named < 0 || can_run(card, named)) {
        return named < 0 ? own : named;
    }
    ls_log(LS_LOG_WARN, "%s cannot run LOCKSTEP_TILES=%s, which needs %s. Using %s.", name, ls_table_name(named),
           named == LS_TABLE_sm_90 ? "Hopper's own tensor cores" : "more shared memory", ls_table_name(own));
    return own;
}
