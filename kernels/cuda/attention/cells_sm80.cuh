/* Loads keys and values for sm_80 attention: from the KV cache, through registers, into f16 smem tiles. It takes one
 * part of each cell at a time, and a warp reads 16 cells. */
#ifndef LS_CUDA_ATTENTION_CELLS_SM80_CUH
#define LS_CUDA_ATTENTION_CELLS_SM80_CUH

#include "kernels/cuda/attention/stored_cell.cuh"
#include "kernels/cuda/common/launch.cuh"

constexpr int KEYS = LS_SM80_KEYS;

/* The row of the smem tiles that this lane reads, in the given half of its warp's 16 rows. */
DEVICE int smem_tile_row(int half) {
    return static_cast<int>(threadIdx.x) / WARP * 16 + half * WARP_CELLS + lane_index() % WARP_CELLS;
}

/* The key that a row of the smem tiles holds. ldmatrix.trans gives thread t rows 2t, 2t + 1, 2t + 8 and 2t + 9, so
 * those hold four neighbouring keys. */
DEVICE int key_in_row(int row) {
    return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
}

/* What reading a part found, in each of a lane's two cells. */
struct part_notes {
    float units[2];      /* of keys */
    uint32_t largest[2]; /* of this lane's values, as f16 bits */
    int shifts[2];
};

/* This is not inlined, so that the kernel has only one copy of every type's dequantizer. */
static __device__ __noinline__ part_notes read_part(int kind, int type, const char *first, const char *second, int size,
                                                    int part, bool of_keys, char *smem_tiles) {
    __builtin_assume(__isGlobal(first) && __isGlobal(second) && __isShared(smem_tiles));
    part_notes notes = {};
    cell_block blocks[2];
    with_cache_kind(kind, [&](auto of) {
        const stored_cell<of.KIND, false> cells[2] = {{first, size, type}, {second, size, type}};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            notes.shifts[half] = cells[half].shift(of_keys ? part : 0, of_keys ? part + 1 : parts_of(size));
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            blocks[half] = cells[half].read(block_of_lane(part), notes.shifts[half]);
        }
    });
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (of_keys) {
            const float squares = blocks[half].squares(block_of_lane(part) * LS_GROUP < size);
            notes.units[half] = blocks[half].round_key(squares, notes.shifts[half]);
        } else {
            notes.largest[half] = blocks[half].largest();
        }
        blocks[half].store<KEYS>(smem_tiles, smem_tile_row(half), block_of_lane(0));
    }
    return notes;
}

/* Reads one head of a cache. A key past the last reads the last cell again, and counts as masked. */
struct cell_reader {
    const kernel_context &ctx;
    const ls_cell_lists &lists;
    const ls_view &view;
    int stream;
    const char *head;

    METHOD cell_reader(const kernel_context &context, const ls_cell_lists &cell_lists, const ls_view &cache,
                       ls_query_tile at)
        : ctx(context), lists(cell_lists), view(cache), stream(at.stream),
          head(ls_row_at(&cache, 0, at.kv_head, at.stream)) {}

    METHOD int size() const {
        return static_cast<int>(view.ne[0]);
    }

    METHOD const char *cell(int tile, int half) const {
        const int key = min(tile * KEYS + key_in_row(smem_tile_row(half)), static_cast<int>(view.ne[1]) - 1);
        return head + ls_cell_of_key(&lists, stream, key, &ctx.trace->bad_index, ctx.tag) * view.nb[1];
    }

    /* Prefetches the warp's cells to L2. */
    METHOD void prefetch(int tile) const {
        constexpr int LINE = 128;
        const int bytes = size() / (ls_is_quantized(view.type) ? LS_GROUP : 1) * static_cast<int>(view.nb[0]);
#pragma unroll 1
        for (int at = block_of_lane(0) * LINE; at < bytes; at += PART_BLOCKS * LINE) {
            prefetch_l2(cell(tile, 0) + at);
            prefetch_l2(cell(tile, 1) + at);
        }
    }

    /* Replaces the warp's rows of the smem tiles, with zeros past the end of a cell. */
    METHOD part_notes read(int tile, int part, bool of_keys, char *smem_tiles) const {
        __syncwarp();
        const part_notes notes = read_part(kind_of(view, head), static_cast<int>(view.type), cell(tile, 0),
                                           cell(tile, 1), size(), part, of_keys, smem_tiles);
        __syncwarp();
        return notes;
    }
};

#endif
