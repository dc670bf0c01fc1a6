/* A slab is the 16 weight rows of one warp, in the narrow and the wide product alike: how they reach the
 * warp's registers, and how their sums become results. It has two halves of 8 rows. In a gated product those
 * are the same rows of the gate and of the up matrix, so that one thread holds both sums of a result. */
#ifndef LS_CUDA_SLAB_CUH
#define LS_CUDA_SLAB_CUH

#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/launch.cuh"

constexpr int SLAB_ROWS = 16;
constexpr int HALF_ROWS = 8;
constexpr int MOST_STAGES = 4;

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

/* The bytes of one warp's ring: as many stages as `room` holds and `chunks` can use, and at least `fewest`.
 */
static inline int ring_bytes_for(const ls_matmul_args &args, int room, int chunks, int fewest) {
    int64_t bytes = 0;
    for (int part = 0; part < args.part_count; part++) {
        with_weight_type(args.parts[part].type, [&](auto tag) {
            const int stage = SLAB_ROWS * chunk_layout<tag.value>::PITCH;
            bytes = ls_max(bytes, stage * ls_max(ls_min(ls_min(room / stage, chunks), MOST_STAGES), fewest));
        });
    }
    return static_cast<int>(bytes);
}

struct slab {
    const ls_matmul_part *part;
    int first_row;
    bool gated;

    /* Slab `index` of a tile. A tile past the last has no rows. */
    METHOD slab(const ls_matmul_args &args, int tile, int tile_rows, int index)
        : gated(args.gate != LS_IDENTITY) {
        int number = 0;
        for (; number + 1 < ls_matmul_outputs(&args) && tile >= ls_matmul_row_tiles(&args, number, tile_rows);
             number++) {
            tile -= ls_matmul_row_tiles(&args, number, tile_rows);
        }
        part = &args.parts[number];
        first_row = (tile * (tile_rows / SLAB_ROWS) + index) * (gated ? HALF_ROWS : SLAB_ROWS);
    }

    METHOD int row_of(int half) const {
        return first_row + (gated ? 0 : half * HALF_ROWS);
    }

    /* A row past the last repeats it, and its sums are dropped. */
    METHOD const char *weights_of(int half, int row) const {
        return part[gated ? half : 0].weights + min(row_of(half) + row, part->rows - 1) * part->row_bytes;
    }
};

/* Streams chunks of a slab through a ring in shared memory that only this warp uses. The bytes stay as the
 * host laid them out. The four lanes that decode a row also fetch it. Past the end of a row they fetch zeros.
 */
template <int TYPE> struct slab_stream {
    using layout = chunk_layout<TYPE>;
    static constexpr int STAGE = SLAB_ROWS * layout::PITCH;
    static constexpr int ROW_LANES = 4;

    const char *rows[2];
    char *ring; /* this lane's row of the first stage */
    int span, row_bytes;
    int stages, stage = 0;
    int chunk, end;

    METHOD slab_stream(const slab &of, char *shared, int ring_bytes, int first_chunk, int end_chunk)
        : row_bytes(static_cast<int>(of.part->row_bytes)), stages(min(ring_bytes / STAGE, MOST_STAGES)),
          chunk(first_chunk), end(end_chunk) {
        /* Hidden from the compiler, which would work out every type's addresses once and keep them all. */
        int lane = lane_index();
        asm volatile("" : "+r"(lane));
        span = lane % ROW_LANES;
        ring = shared + lane / ROW_LANES * layout::PITCH;
        rows[0] = of.weights_of(0, lane / ROW_LANES);
        rows[1] = of.weights_of(1, lane / ROW_LANES);
    }

    static METHOD int low_bits(const char *address, int mask) {
        return static_cast<int>(reinterpret_cast<uintptr_t>(address)) & mask;
    }

    template <bool ENDS_ROW> METHOD void fetch_half(int half, int number, int to_stage) const {
        const char *first = rows[half] + number * layout::BYTES;
        /* Lanes start at a sector's edge, so that no instruction asks for half of one that the next asks for.
         */
        const int early = layout::IS_PLAIN ? 0 : low_bits(first, 31);
        const int unit = span - early / 16;
        const char *from = first + (span * 16 - early);
        const int left = row_bytes - number * layout::BYTES - (span * 16 - early);
        const uint32_t to =
            shared_address(ring) + to_stage * STAGE + half * HALF_ROWS * layout::PITCH + unit * 16;
#pragma unroll
        for (int i = 0; i < layout::UNITS + !layout::IS_PLAIN; i += ROW_LANES) {
            const uint32_t place = to + (layout::IS_PLAIN ? i + i / 8 : i) * 16;
            if ((i > 0 || unit >= 0) && (i + ROW_LANES <= layout::UNITS || unit + i < layout::UNITS)) {
                ENDS_ROW ? copy_async(place, from + i * 16, min(max(left - i * 16, 0), 16))
                         : copy_async(place, from + i * 16);
            }
        }
    }

    METHOD void fetch(int number, int to_stage) const {
        const bool is_whole_units = layout::IS_ALIGNED && !layout::IS_PLAIN;
        if (is_whole_units || number * layout::BYTES + layout::UNITS * 16 <= row_bytes) {
            fetch_half<false>(0, number, to_stage);
            fetch_half<false>(1, number, to_stage);
        } else {
            fetch_half<true>(0, number, to_stage);
            fetch_half<true>(1, number, to_stage);
        }
    }

    /* Once for a ring. A copy of the stream may do it. */
    METHOD void start() const {
#pragma unroll 1
        for (int i = 0; i < stages; i++) {
            if (chunk + i < end) {
                fetch(chunk + i, i);
            }
            commit_copies();
        }
    }

    METHOD void await_chunk() const {
        static_assert(MOST_STAGES == 4, "the wait takes only a constant");
        stages == 1   ? await_copies<0>()
        : stages == 2 ? await_copies<1>()
        : stages == 3 ? await_copies<2>()
                      : await_copies<3>();
        __syncwarp();
    }

    /* This thread's span of its row in one half, as mma deals them out. */
    METHOD decoder<TYPE> decoder_of(int half) const {
        const int early = layout::IS_ALIGNED ? 0 : low_bits(rows[half] + chunk * layout::BYTES, 15);
        return {ring + stage * STAGE + half * HALF_ROWS * layout::PITCH + early, span};
    }

    METHOD void advance() {
        __syncwarp(); /* every lane has read the stage */
        if (chunk + stages < end) {
            fetch(chunk + stages, stage);
        }
        commit_copies();
        chunk++;
        stage = stage + 1 == stages ? 0 : stage + 1;
    }
};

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

/* A thread's sums lie as mma leaves them: for each 8 tokens, two tokens of its row in each half. */
template <int SUMS> struct slab_results {
    const ls_matmul_args &args;
    const slab &of;
    int row, first_token;
    float scales[SUMS / 2];
    float addends[SUMS];

    METHOD int token_of(int i) const {
        return first_token + i / 4 * 8 + i % 2;
    }

    METHOD int row_of(int i) const {
        return row + i / 2 % 2 * HALF_ROWS;
    }

    METHOD bool exists(int i) const {
        return token_of(i) < args.tokens && row_of(i) < of.part->rows;
    }

    /* All loads come before the first store, which may be to the same place. */
    METHOD slab_results(const ls_matmul_args &arguments, const ticket &job, const slab &rows, int token)
        : args(arguments), of(rows), row(rows.first_row + lane_index() / 4),
          first_token(token + lane_index() % 4 * 2) {
        const float *all_scales = reinterpret_cast<const float *>(job.scratch + args.scales_at);
#pragma unroll
        for (int i = 0; i < SUMS; i++) {
            if (i % 4 < 2) {
                scales[i / 4 * 2 + i % 2] = token_of(i) < args.tokens ? all_scales[token_of(i)] : 0.0F;
            }
            addends[i] = -0.0F;
        }
        if (of.part->addend) {
#pragma unroll
            for (int i = 0; i < SUMS; i++) {
                addends[i] = exists(i) ? ls_matmul_addend(of.part, row_of(i), token_of(i)) : 0.0F;
            }
        }
    }

    template <int GATE> METHOD void store_gated(const ls_matmul_part &part, const float *sums) const {
#pragma unroll
        for (int i = 0; i < SUMS; i++) {
            if (i % 4 < 2 && exists(i)) {
                ls_matmul_store(&part, row, token_of(i),
                                ls_matmul_gated(GATE, sums[i], sums[i + 2], scales[i / 4 * 2 + i % 2]));
            }
        }
    }

    METHOD void store(const float *sums) const {
        const ls_matmul_part part = *of.part;
        if (args.gate == LS_SILU) {
            store_gated<LS_SILU>(part, sums);
        } else if (args.gate == LS_GELU) {
            store_gated<LS_GELU>(part, sums);
        } else if (args.gate == LS_RELU) {
            store_gated<LS_RELU>(part, sums);
        } else {
#pragma unroll
            for (int i = 0; i < SUMS; i++) {
                if (exists(i)) {
                    ls_matmul_store(&part, row_of(i), token_of(i),
                                    ls_matmul_plain(sums[i], scales[i / 4 * 2 + i % 2], addends[i]));
                }
            }
        }
    }
};

/* Adds pieces in order, from zero. */
DEVICE void add_pieces(float (&total)[4], const float4 *first, int64_t stride, int pieces) {
    float4 all[LS_PIECES];
#pragma unroll
    for (int piece = 0; piece < LS_PIECES; piece++) {
        all[piece] = piece < pieces ? first[piece * stride] : float4{};
    }
    total[0] = total[1] = total[2] = total[3] = 0.0F;
#pragma unroll
    for (const float4 &piece : all) {
        total[0] += piece.x;
        total[1] += piece.y;
        total[2] += piece.z;
        total[3] += piece.w;
    }
}

#endif
