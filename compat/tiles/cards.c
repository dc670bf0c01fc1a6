#include "compat/tiles/cards.h"

#include "env/log.h"

#include <stdio.h>
#include <stdlib.h>

enum { OLDEST = 75, ORIN = 87, HOPPER = 90 };

/* A binary runs on the later minor versions of its major one. CUDA does not promise that for Orin or for sm_90a. */
static bool runs_on(struct ls_code code, int capability) {
    if (code.binary == LS_PTX) {
        return code.source <= capability;
    }
    if (code.source == HOPPER || code.binary == ORIN || capability == ORIN) {
        return code.binary == capability;
    }
    return code.binary / 10 == capability / 10 && code.binary <= capability;
}

/* CUDA's own choice: the latest binary that runs on the card, and else the PTX. */
bool ls_find_code(struct ls_card *card, const struct ls_code *built, int ordinal, const char *name) {
    char held[128] = "";
    card->code = (struct ls_code){0, 0};
    for (const struct ls_code *code = built; code->binary; code++) {
        if (runs_on(*code, card->capability) && (!card->code.binary || code->binary > card->code.binary)) {
            card->code = *code;
        }
        const bool is_ptx = code->binary == LS_PTX;
        snprintf(held + strlen(held), sizeof held - strlen(held), "%s%s_%d", *held ? ", " : "",
                 is_ptx ? "compute" : "sm", is_ptx ? code->source : code->binary);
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

bool ls_lacks_tensor_cores(const struct ls_card *card, const char *name) {
    static const char *const models[] = {"GTX 16", "MX450", "MX550", "T400",  "T500",
                                         "T550",   "T600",  "T1000", "T1200", "T2000"};
    for (size_t i = 0; i < sizeof models / sizeof *models; i++) {
        if (card->capability == OLDEST && strstr(name, models[i])) {
            return true;
        }
    }
    return false;
}

const char *ls_table_name(int table) {
#define TABLE_NAME(table, kib) #table,
    static const char *const names[] = {LS_TILE_TABLES(TABLE_NAME)};
    return names[table];
}

/* What the table needs and the card does not have, or NULL. */
static const char *what_is_lacking(const struct ls_card *card, int table) {
    if (ls_table_has_wgmma(table) && !ls_has_wgmma(card)) {
        return "Hopper's own tensor cores";
    }
    if (ls_table_shared(table) > card->shared) {
        return "more shared memory";
    }
    if (ls_table_loader(table) == LS_TMA && card->code.source < HOPPER) {
        return "TMA";
    }
    return ls_table_loader(table) == LS_CP_ASYNC && card->code.source == OLDEST ? "cp.async" : NULL;
}

static bool can_run(const struct ls_card *card, int table) {
    return !what_is_lacking(card, table);
}

int ls_table_for(const struct ls_card *card, const char *name) {
    const int architecture = card->code.source < card->code.binary ? card->code.source : card->capability;
    int own = LS_TABLE_COUNT - 1;
    while (own > 0 && (strtol(ls_table_name(own) + strlen("sm_"), NULL, 10) > architecture || !can_run(card, own))) {
        own--;
    }
    const int named = ls_knobs()->tiles - 1;
    if (named < 0 || can_run(card, named)) {
        return named < 0 ? own : named;
    }
    ls_log(LS_LOG_WARN, "%s cannot run LOCKSTEP_TILES=%s, which needs %s. Using %s.", name, ls_table_name(named),
           what_is_lacking(card, named), ls_table_name(own));
    return own;
}
