/* A slab is the 16 weight rows of one tensor-core step, in every matmul kernel. It has two halves of 8 rows. In a gated
 * product those are the same rows of the gate and of the up matrix, so that one thread holds both sums of a result. */
#ifndef LS_CUDA_GEMM_WARP_TILE_CUH
#define LS_CUDA_GEMM_WARP_TILE_CUH

#include "kernels/cuda/config/tile_loads.h"
#include "kernels/cuda/dequant/grid.cuh"
#include "kernels/cuda/dequant/legacy.cuh"
#include "kernels/cuda/dequant/nibble.cuh"
#include "kernels/cuda/dequant/ternary.cuh"
#include "kernels/cuda/gemm/matmul.cuh"

constexpr int SLAB_ROWS = 16;
constexpr int HALF_ROWS = 8;
constexpr int EVERY_FAMILY = LS_FAMILY_NONE;

template <int TYPE> struct type_tag { static constexpr int value = TYPE; };

/* Calls visit(type_tag<type>()), if the type is of the family. */
template <int FAMILY, typename Visitor> DEVICE void with_weight_type(int type, Visitor visit) {
#define LS_VISIT(name, ...)                                                                                            \
    case LS_##name:                                                                                                    \
        if constexpr (FAMILY == EVERY_FAMILY || FAMILY == ls_family_of(LS_##name)) {                                   \
            visit(type_tag<LS_##name>());                                                                              \
        }                                                                                                              \
        break;
    switch (type) { LS_MATMUL_TYPES(LS_VISIT) }
#undef LS_VISIT
}

template <int TYPE> struct chunk_format {
    static constexpr int ELEMENTS = ls_block_elements(TYPE); /* of a block */
    static constexpr int BYTES = ls_chunk_bytes(TYPE);
    static constexpr bool IS_ALIGNED = ls_most_early(TYPE) == 0;
};

LS_CONSTANT_FN bool has_books(int family) {
#define LS_HAS_BOOK(name, ...) (ls_family_of(LS_##name) == family && ls_book_of(LS_##name) != LS_BOOK_NONE) ||
    return LS_MATMUL_TYPES(LS_HAS_BOOK) family == EVERY_FAMILY;
#undef LS_HAS_BOOK
}

/* By every thread, before a barrier. No kernel writes the books. */
template <int FAMILY> DEVICE void load_book(const ls_matmul_args &args, char *book) {
    if constexpr (has_books(FAMILY)) {
        const uint4 *from = reinterpret_cast<const uint4 *>(args.books + ls_book_at(args.book));
        for (int unit = threadIdx.x; unit < ls_book_bytes(args.book) / LS_UNIT; unit += blockDim.x) {
            reinterpret_cast<uint4 *>(book)[unit] = from[unit];
        }
    }
}

/* Past the last, or unless `wanted`, an empty one. */
DEVICE ls_cohort routed_cohort(const ls_matmul_args &args, const ticket &job, int number, bool wanted = true) {
    uint4 words = {};
    load_if(wanted && number < args.cohorts,
            reinterpret_cast<const ls_cohort *>(job.scratch + args.cohorts_at) + number, words);
    return {static_cast<int>(words.x), static_cast<int>(words.y), static_cast<int>(words.z), 0};
}

/* The tiles of the parts, numbered through. */
struct tile_numbers {
    int first[LS_MATMUL_PARTS]; /* of each part; INT32_MAX for one without results */
    int count;
};

static inline tile_numbers number_tiles(const ls_matmul_args &args) {
    tile_numbers tiles = {};
    for (int part = 0; part < LS_MATMUL_PARTS; part++) {
        const bool exists = part < ls_matmul_outputs(&args);
        tiles.first[part] = exists ? tiles.count : INT32_MAX;
        tiles.count += exists ? ls_matmul_row_tiles(&args, part) : 0;
    }
    return tiles;
}

struct slab {
    const ls_matmul_part *part;
    int first_row;
    bool gated;

    /* Slab `index` of a tile. A tile past the last has no rows. */
    METHOD slab(const ls_matmul_args &args, const tile_numbers &tiles, int tile, int tile_rows, int index)
        : gated(args.gate != LS_IDENTITY) {
        static_assert(LS_MATMUL_PARTS == 3, "two comparisons find the part");
        const int number = (tile >= tiles.first[1]) + (tile >= tiles.first[2]);
        part = &args.parts[number];
        first_row = ((tile - tiles.first[number]) * (tile_rows / SLAB_ROWS) + index) * (gated ? HALF_ROWS : SLAB_ROWS);
    }

    /* A row past the last repeats it, and its sums are dropped. */
    METHOD const char *weights_of(int expert, int half, int row) const {
        const int number = min(first_row + (gated ? 0 : half * HALF_ROWS) + row, part->rows - 1);
        return part[gated ? half : 0].weights + (static_cast<int64_t>(expert) * part->rows + number) * part->row_bytes;
    }
};

template <typename Decoder> DEVICE void fetch_quarter(Decoder (&halves)[2], int quarter) {
    halves[0].fetch(quarter);
    halves[1].fetch(quarter);
}

template <typename Decoder>
DEVICE void decode_quarter(Decoder (&halves)[2], int quarter, uint32_t (&operands)[QUARTER_STEPS][4]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        step_pairs steps[QUARTER_STEPS];
        halves[half].quarter(quarter, steps);
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            operands[s][half] = steps[s].even;
            operands[s][half + 2] = steps[s].odd;
        }
    }
}

#endif
