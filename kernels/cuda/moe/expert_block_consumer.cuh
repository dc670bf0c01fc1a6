/* The consumer warps of the expert block's kernel. For each run they convert its activations into shared memory. Then
 * they take the K blocks of its warp tiles in turn, and leave their values in the stage for its producer. */
#ifndef LS_CUDA_MOE_EXPERT_BLOCK_CONSUMER_CUH
#define LS_CUDA_MOE_EXPERT_BLOCK_CONSUMER_CUH

#include "kernels/cuda/gemm/convert.cuh"
#include "kernels/cuda/gemm/gemv_bytes.cuh"
#include "kernels/cuda/moe/expert_block_shared.cuh"

enum { HIGH_LIMB, LOW_LIMB, NO_LIMB }; /* what a lane gives to the MMAs */
constexpr int HEADER_ROW = LS_EXPERT_OPERAND_ROWS - 1;

/* Multiplies a K block, and gives its values for the columns 0 to 3. `header` has the two limbs of the group sums and
 * the scale, and is zeros in a lane without a column. Other columns hold anything, which harms no result. */
template <int TYPE>
DEVICE void multiply_k_block(const fragment_source (&rows)[2], const char *operands, int pitch, int limb, uint4 header,
                             float (&values)[4]) {
    constexpr bool MINIMUMS = ls_has_minimums(TYPE);
    const float scale = ls_from_bits(header.z);
    const bool refined = __any_sync(ALL_LANES, is_refined(scale));
    const bool wanted = limb <= refined;
    dequantizer<TYPE> halves[2] = {rows[0], rows[1]};
    float chains[2][4] = {};
    uint4 pairs[2] = {};
    fetch_quarter(halves, 0);
#pragma unroll
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        uint32_t a[QUARTER_MMAS][4];
        load_shared_if(wanted, operands + 2 * quarter * pitch, pairs[0]);
        load_shared_if(wanted, operands + (2 * quarter + 1) * pitch, pairs[1]);
        dequantize_quarter(halves, quarter, a);
        if (quarter + 1 < QUARTERS) {
            fetch_quarter(halves, quarter + 1);
        }
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint4 &pair = pairs[s / 2];
            mma(chains[s % 2], a[s], s % 2 ? pair.z : pair.x, s % 2 ? pair.w : pair.y);
        }
#if __CUDA_ARCH__ >= 1200
        if constexpr (TYPE == LS_Q5_K) {
            scheduling_barrier(pitch >> 31); /* or ptxas would spill a register to overlap the quarters */
        }
#endif
    }
    const k_block_units<MINIMUMS> units(halves);
    float minimums[4] = {};
    if constexpr (MINIMUMS) {
        mma(minimums, units.minimums, header.x, header.y);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        values[i] = chains[0][i] + chains[1][i];
    }
    if (__builtin_expect(refined, 0)) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] += carry_of(__shfl_xor_sync(ALL_LANES, values[i], WIDTH / 2), scale_of_accumulator(scale, i));
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        values[i] = units.value(i, values[i], minimums[i]);
    }
}

/* The product in int8 takes half the time, but one column at a time. */
DEVICE bool takes_bytes(const ls_expert_product &product, int columns) {
    return product.type == LS_Q4_K && columns <= 2;
}

/* Unless `real`, the warp is not among the consumers. It only warms the instruction cache, and writes nothing. */
struct expert_consumer {
    const ls_expert_block_args &args;
    const kernel_context &ctx;
    expert_shared &shared;
    int warp;
    bool real;
    stage_pipeline pipeline{shared.pipeline, args.memory.stages};
    int next = warp; /* this warp's next K block, counted from the first of the stage */

    METHOD void meet() const {
        sync_among(real ? 1 : 2 + warp, real ? CONSUMERS * WARP : WARP);
    }

    METHOD int operand_pitch() const {
        return ls_expert_operand_pitch(args.memory.width);
    }

    /* In a row of operands, the columns' high limbs come first, and then their low ones. */
    METHOD uint32_t operands_of(int k_block, int column, bool low) const {
        return shared_address(expert_stages) + args.memory.activations_at +
               k_block * LS_EXPERT_OPERAND_ROWS * operand_pitch() +
               (column + (low ? args.memory.width : 0)) * ROW_LANES * LS_VEC16;
    }

    /* Limbs in bytes take the place of those rows. */
    METHOD char *planes_of(int k_block, int column, bool low) const {
        return stage_pointer(operands_of(k_block, 0, false) + (2 * column + low) * 2 * LS_K_BLOCK);
    }

    /* Leaves a K block's values for each column at `to`. */
    METHOD void multiply_bytes(const fragment_source (&rows)[2], int k_block, int columns, byte_activations &bytes,
                               uint32_t to) const {
        const int lane = fresh_lane_index();
#pragma unroll 1
        for (int column = 0; column == 0 || column < columns; column++) {
            uint4 header = {};
            const uint32_t headers = operands_of(k_block, column, false) + HEADER_ROW * operand_pitch();
            load_shared_if(real, stage_pointer(headers + lane % ROW_LANES * LS_VEC16), header);
            bytes.operands.gather_fragment(real ? planes_of(k_block, column, false) : shared.zeros, lane);
            bytes.planes = planes_of(k_block, column, true);
            float values[4];
            bytes.multiply_k_block(type_tag<LS_Q4_K>(), rows, __any_sync(ALL_LANES, is_refined(ls_from_bits(header.z))),
                                   {header.x, header.y}, values);
            if (real && lane % ROW_LANES == column) {
                reinterpret_cast<float2 *>(stage_pointer(to))[lane] = {values[0], values[2]};
            }
            store_shared_if(real && lane == 0, to + SCALES_AT + column * sizeof(float), ls_from_bits(header.z));
        }
    }

    /* Hidden values come from other blocks, so this waits until they all have. */
    METHOD void load_activations(const ls_expert_product &product, const expert_columns &of, int k_block, int column,
                                 run_of_floats &x) const {
        const bool is_down = ls_is_down(&product);
        const int first = k_block * LS_K_BLOCK + fresh_lane_index() * LS_NORM_RUN;
        const char *rows = is_down ? ctx.scratch + product.hidden_at : args.router.norm.dst.data;
        const float *from = reinterpret_cast<const float *>(rows) +
                            (nth_byte(is_down ? of.columns : of.tokens, column % WIDTH) * product.k + first);
        bool is_missing = column < of.count && first < product.k;
        memset(x, 0, sizeof x);
#pragma unroll 1
        do {
            poll_if(is_missing, from, x);
            poll_if(is_missing, from + 4, x + 4);
            uint32_t highest = 0;
#pragma unroll
            for (const float value : x) {
                highest = max(highest, ls_bits(value));
            }
            is_missing = is_down && highest == UNWRITTEN;
        } while (__any_sync(ALL_LANES, is_missing));
    }

    METHOD void convert(const ls_expert_product &product, const expert_columns &of) const {
        const int lane = fresh_lane_index();
        const int k_blocks = ls_matmul_k_blocks(product.k);
#pragma unroll 1
        for (int k_block = warp, column = 0, turn = 0;; k_block += CONSUMERS, turn++) {
#pragma unroll 1
            for (; k_block >= k_blocks && column < of.count; column++) {
                k_block -= k_blocks;
            }
            if (turn && column >= of.count) {
                break;
            }
            run_of_floats x;
            load_activations(product, of, k_block, column, x);
            if (turn == 0) {
                meet(); /* ends the reading of the last run's operands */
            }
            if (real && column >= of.count) {
                break;
            }
            const block_header header = convert_k_block<true, true>(
                x, product.refining_peak, [](auto &, float) {},
                [&](uint4 limbs, bool low) INLINED {
                    if (!takes_bytes(product, of.count)) {
                        const uint32_t to = operands_of(k_block, column, low) + lane % 8 * operand_pitch();
                        store_shared_if(real, to + lane / 8 * LS_VEC16, limbs);
                    } else if (real) {
                        byte_activations{planes_of(k_block, column, low)}.fill_planes(limbs, lane);
                    }
                });
            const uint4 both = {header.group_sums, __shfl_down_sync(ALL_LANES, header.group_sums, 1),
                                ls_bits(header.scale), 0};
            const uint32_t to = operands_of(k_block, column, false) + HEADER_ROW * operand_pitch();
            store_shared_if(real && lane % 8 == 0, to + lane / 8 * LS_VEC16, both);
        }
        meet();
    }

    /* Every warp passes through every stage, even one in which it has no K block, or it could mistake a phase. */
    template <int TYPE, bool IN_BYTES = false>
    METHOD void consume_run(const ls_expert_product &product, int columns, int tiles) {
        const int lane = fresh_lane_index();
        const int row = lane / ROW_LANES; /* of the weights, and the column of the activations */
        const int fragment = lane % ROW_LANES;
        const int k_blocks = ls_matmul_k_blocks(product.k);
        const uint32_t stages = __shfl_sync(ALL_LANES, shared_address(expert_stages), 0);
        const uint32_t zeros = __shfl_sync(ALL_LANES, shared_address(shared.zeros), 0);
        const uint32_t own_row = opaque(stages + row * product.pitch);
        const uint32_t own_operands = opaque(operands_of(0, row % WIDTH, row >= WIDTH) + fragment * LS_VEC16);
        const int own_end =
            opaque(real ? (product.k - fragment * LS_EXPERT_FRAGMENT + LS_K_BLOCK - 1) / LS_K_BLOCK : 0);
        const int limb = opaque(row % WIDTH < columns ? row / WIDTH : NO_LIMB);
        byte_activations bytes = {};
#pragma unroll 1
        for (; tiles > 0; tiles -= product.stage_tiles) {
            const int count = real ? min(tiles, product.stage_tiles) * k_blocks : CONSUMERS;
            const int stage = pipeline.stage * args.memory.stage_bytes;
            if (real) {
                pipeline.wait_full();
            }
#pragma unroll 1
            for (; next < count; next += CONSUMERS) {
                const int tile = next * product.per_k_block >> LS_EXPERT_RECIPROCAL_BITS;
                const int k_block = next - tile * k_blocks;
                const uint32_t first =
                    own_row + stage + tile * HALF_ROWS * product.pitch + k_block * k_block_format<TYPE>::BYTES;
                const uint32_t second = first + product.stage_tiles * HALF_ROWS * product.pitch;
                const bool exists = k_block < own_end;
                const fragment_source rows[2] = {{stage_pointer(exists ? first : zeros), fragment, nullptr},
                                                 {stage_pointer(exists ? second : zeros), fragment, nullptr}};
                const uint32_t to = stages + stage + args.memory.values_at + next * LS_EXPERT_VALUE_BYTES;
                if constexpr (IN_BYTES) {
                    multiply_bytes(rows, k_block, columns, bytes, to);
                } else {
                    const char *operands =
                        stage_pointer(own_operands + k_block * LS_EXPERT_OPERAND_ROWS * operand_pitch());
                    uint4 header = {};
                    load_shared_if(limb == HIGH_LIMB, operands + HEADER_ROW * operand_pitch(), header);
                    float values[4];
                    multiply_k_block<TYPE>(rows, operands, operand_pitch(), limb, header, values);
                    store_shared_if(
                        real && fragment < WIDTH / 2, to + (row * 2 + fragment) * LS_VEC16,
                        uint4{ls_bits(values[0]), ls_bits(values[2]), ls_bits(values[1]), ls_bits(values[3])});
                    store_shared_if(limb == HIGH_LIMB && fragment == 0, to + SCALES_AT + lane, ls_from_bits(header.z));
                }
            }
            next -= count;
            mbarrier_arrive_if(real, pipeline.empty());
            pipeline.advance_if(real);
        }
    }

    METHOD void take_product(int number, bool converts) {
        const ls_expert_product &product = args.products[number];
#pragma unroll 1
        for (tile_span span = real ? shared.spans[number] : tile_span{0, 0, 1}; span.count;) {
            const tile_span run = take_run(product, span);
            const expert_columns of = real ? shared.expert_tiles[run.expert_tile] : expert_columns{};
            if (converts) {
                convert(product, of);
            }
            if (converts && !real) {
                break;
            }
            if (takes_bytes(product, of.count)) {
                consume_run<LS_Q4_K, true>(product, of.count, run.count);
                continue;
            }
#define CONSUME(name)                                                                                                  \
    case LS_##name: consume_run<LS_##name>(product, of.count, run.count); break;
            switch (product.type) { LS_EXPERT_TYPES(CONSUME) }
#undef CONSUME
        }
    }

    METHOD void take_products(int first, int end, bool converts) {
#pragma unroll 1
        for (int number = first; number < end; number++) {
            take_product(number, converts);
        }
    }
};

#endif
