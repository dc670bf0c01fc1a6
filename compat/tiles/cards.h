/* Which of the build's code a GPU runs, and which tile table. Architectures are numbers: 86 is sm_86. */
#ifndef LS_COMPAT_TILES_CARDS_H
#define LS_COMPAT_TILES_CARDS_H

#include "compat/tiles/tiles.h"

enum { LS_PTX = -1 };

/* Kernels with the instructions of `source`, assembled for `binary`. That is LS_PTX if the driver assembles them, and
 * otherwise differs from `source` only in builds for tests. */
struct ls_code {
    int source, binary;
};

struct ls_card {
    int capability;
    int shared;         /* the most bytes of shared memory that a block can have */
    int driver;         /* the latest CUDA that it serves, as 1000 * major + 10 * minor */
    bool is_integrated; /* its memory is the host's */
    struct ls_code code;
};

static inline bool ls_has_pdl(const struct ls_card *card) {
    return card->code.source >= 90;
}

static inline bool ls_has_wgmma(const struct ls_card *card) {
    return card->code.source == 90 && card->code.binary != LS_PTX;
}

/* Fills in the code, from a list that ends with zeros. If there is none, warns that the GPU is left out. */
bool ls_find_code(struct ls_card *card, const struct ls_code *built, int ordinal, const char *name);

/* Turing's two smallest chips run mma.sync on their f16 units, many times slower. Only the name tells them apart. */
bool ls_lacks_tensor_cores(const struct ls_card *card, const char *name);

/* The table that LOCKSTEP_TILES names, else the card's own. */
int ls_table_for(const struct ls_card *card, const char *name);

const char *ls_table_name(int table);

#endif
