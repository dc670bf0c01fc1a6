/* A slab is the 16 weight rows of one tensor-core step, in the narrow and the wide product alike. It has two
 * halves of 8 rows. In a gated product those are the same rows of the gate and of the up matrix, so that one thread
 * holds both sums of a result. */
#ifndef LS_CUDA_SLAB_CUH
#define LS_CUDA_SLAB_CUH

#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/launch.cuh"

constexpr int SLAB_ROWS = 16;
constexpr int HALF_ROWS = 8;

/* The launchers of matmul_narrow.cu and matmul_wide.cu, for activations that are in scratch. */
int launch_narrow_matmul(const ls_matmul_args &args, const ls_launch *how);
int launch_wide_matmul(const ls_matmul_args &args, const ls_launch *how);

template <int TYPE> struct type_tag { static constexpr int value = TYPE; };

/* Calls visit(type_tag<type>()). */
#pragma nv_exec_check_disable
template <typename Visitor>
static __host__ __device__ __forceinline__ void with_weight_type(int type, Visitor visit) {
#define LS_VISIT(name)                                                                                       \
    case LS_##name: visit(type_tag<LS_##name>()); break;
    switch (type) { LS_MATMUL_TYPES(LS_VISIT) }
#undef LS_VISIT
}

/* The largest size_of(type_tag) among the parts. */
template <typename Sizer> static int largest_of_parts(const ls_matmul_args &args, Sizer size_of) {
    int64_t largest = 0;
    for (int part = 0; part < args.part_count; part++) {
        with_weight_type(args.parts[part].type, [&](auto tag) { largest = ls_max(largest, size_of(tag)); });
    }
    return static_cast<int>(largest);
}

/* The tiles of the parts, numbered through. */
struct tile_numbers {
    int first[LS_MATMUL_PARTS]; /* of each part; INT32_MAX for one without results */
    int count;
};

static inline tile_numbers number_tiles(const ls_matmul_args &args, int tile_rows) {
    tile_numbers tiles = {};
    for (int part = 0; part < LS_MATMUL_PARTS; part++) {
        const bool exists = part < ls_matmul_outputs(&args);
        tiles.first[part] = exists ? tiles.count : INT32_MAX;
        tiles.count += exists ? ls_matmul_row_tiles(&args, part, tile_rows) : 0;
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
        first_row = ((tile - tiles.first[number]) * (tile_rows / SLAB_ROWS) + index) *
                    (gated ? HALF_ROWS : SLAB_ROWS);
    }

    /* A row past the last repeats it, and its sums are dropped. */
    METHOD const char *weights_of(int half, int row) const {
        const int number = min(first_row + (gated ? 0 : half * HALF_ROWS) + row, part->rows - 1);
        return part[gated ? half : 0].weights + number * part->row_bytes;
    }
};

template <int TYPE> DEVICE void fetch_quarter(decoder<TYPE> (&halves)[2], int quarter) {
    halves[0].fetch(quarter);
    halves[1].fetch(quarter);
}

template <int TYPE>
DEVICE void decode_quarter(decoder<TYPE> (&halves)[2], int quarter, uint32_t (&operands)[QUARTER_STEPS][4]) {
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
