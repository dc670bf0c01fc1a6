/* The padding rules: what a matmul tile needs in shared memory, and how far past its last token it may read.
 * compat/tiles/guard.cu checks them against the kernels' loads, at compile time, for every row of every table. */
#ifndef LS_COMPAT_TILES_PADDING_H
#define LS_COMPAT_TILES_PADDING_H

#include "kernels/cuda/config/tile_tables.h"

/* Where two blocks would have a single stage each, as with 16-bit weights, one block with three streams faster. */
LS_CONSTANT_FN int ls_narrow_room(int pieces, int stage) {
    const int blocks = ls_narrow_blocks(pieces);
    return blocks == 2 && 2 * stage > LS_NARROW_ROOM / blocks ? LS_LONE_NARROW_ROOM : LS_NARROW_ROOM / blocks;
}

struct ls_tile_needs {
    struct ls_tile_memory memory;
    int activation_padding; /* places after a tile's last token whose activations it may load */
    int expert_id_padding;  /* and whose routes are read, to fill those places */
};

/* For weights whose widest ls_row_pitch is `pitch`, where a block may have `shared` bytes. */
LS_CONSTANT_FN struct ls_tile_needs ls_needs_of(struct ls_tile tile, int shared, int pitch, int book, int pieces) {
    const int panel = tile.kernel == LS_WIDE ? tile.tokens * LS_PANEL_ROW : 0;
    const int slack = tile.kernel == LS_WIDE ? LS_PANEL_ALIGNMENT : 0;
    const int share = (shared + LS_SHARED_PER_BLOCK) / ls_tile_blocks(tile.kernel, tile.tokens) - LS_SHARED_PER_BLOCK;
    const int stage = tile.rows * pitch;
    const int room = (tile.kernel == LS_NARROW ? ls_narrow_room(pieces, stage) : share - LS_STATIC_SHARED) - slack -
                     ls_book_bytes(book);
    const int fitting = (room - LS_MOST_PANELS / 2 * panel) / stage; // NOLINT(clang-analyzer-core.DivideZero)
    const int fewest = tile.kernel == LS_WIDE ? 2 : 1;
    const int stages = fitting < fewest ? fewest : fitting < tile.most_stages ? fitting : tile.most_stages;
    const int spare = panel ? (room - stages * stage) / panel : 0;
    const int panels = spare < LS_MOST_PANELS ? spare : LS_MOST_PANELS;
    const int book_at = panels * panel + stages * stage;
    const int activation_padding = tile.kernel == LS_NARROW ? 0 : tile.tokens - 1;
    const int expert_id_padding = tile.kernel == LS_NARROW ? 0 : tile.tokens - 1;
    const int bytes = slack + book_at + ls_book_bytes(book);
    const struct ls_tile_needs needs = {{panels, stages, stage, book_at, bytes}, activation_padding, expert_id_padding};
    return needs;
}

#endif
