/* Converts the cells of the usual caches in place, with packed f16 arithmetic and tensor cores. A warp takes eight cells
 * at a time, and four neighbouring lanes share a part of one, as they share a row of an MMA's operand. */
#ifndef LS_CUDA_ATTENTION_DECODE_USUAL_CELLS_CUH
#define LS_CUDA_ATTENTION_DECODE_USUAL_CELLS_CUH

#include "kernels/cuda/attention/decode/block.cuh"
#include "kernels/cuda/attention/values.cuh"

constexpr int CELL_LANES = WARP / WARP_CELLS;

/* This lane's quarter of each part of one cell. No step needs to know which elements those are, so they are chosen to
 * spread a warp's accesses over the banks. The last part of a cell may be half as long. */
template <int TYPE, int KEYS, int SIZE> struct usual_cell {
    static constexpr int PARTS = (SIZE + LS_HEAD_PART - 1) / LS_HEAD_PART;
    static constexpr int SMEM_TILE_BYTES = KEYS * SMEM_TILE_ROW;
    static constexpr bool IS_QUANTIZED = TYPE != LS_F16;
    static_assert(SIZE % (TYPE == LS_F16 ? LS_HEAD_PART / 2 : LS_HEAD_PART) == 0, "lanes must have equal shares");

    char *smem_tiles;
    int key, skew, lane;

    METHOD int quarter() const {
        return lane % CELL_LANES;
    }

    static METHOD int vec16s_in(int part) {
        return (part + 1) * LS_HEAD_PART <= SIZE ? BLOCK_VEC16S : BLOCK_VEC16S / 2;
    }

    /* A lane of a quantized cell has a block. With q8_0, the last two lanes have its second half first. */
    METHOD uint4 &vec16_at(int part, int i) const {
        const int first =
            TYPE == LS_F16 ? 2 * quarter() : BLOCK_VEC16S * quarter() + (TYPE == LS_Q8_0 ? quarter() & 2 : 0);
        const int flipped = TYPE == LS_F16 ? i % 2 : i;
        const int smem_tile = part * PART_SMEM_TILES + (TYPE == LS_F16 ? i / 2 : 0);
        return *reinterpret_cast<uint4 *>(smem_tiles + (smem_tile_offset(KEYS, key, first) ^ flipped * VEC16) +
                                          smem_tile * SMEM_TILE_BYTES);
    }

    METHOD staged_cell<TYPE, KEYS> staged() const {
        return {smem_tiles + staged_offset(key), SIZE, skew};
    }

    METHOD const char *block_in(int part) const {
        return staged().block_at(part * PART_BLOCKS + quarter());
    }

    /* The shift that the parts from `first` up to `end` share. */
    METHOD int shift(int first, int end) const {
        if constexpr (TYPE == LS_F16) {
            return 0;
        } else {
            uint32_t bits = 0;
#pragma unroll
            for (int part = first; part < end; part++) {
                bits = max(bits, block_format<TYPE>::largest(block_in(part)));
            }
            const uint32_t shifted = __ballot_sync(ALL_LANES, ls_cell_shift(TYPE, bits));
            return shifted & 0xFU << (lane & -CELL_LANES) ? LS_LARGE_SCALE_SHIFT : 0;
        }
    }

    /* Reads f16 numbers, such as store() has left. */
    METHOD cell_block load(int part) const {
        cell_block out;
#pragma unroll
        for (int i = 0; i < vec16s_in(part); i++) {
            out.set(i, vec16_at(part, i));
        }
        return out;
    }

    /* Reads what was copied from the cache. */
    METHOD cell_block read(int part, int shift) const {
        if constexpr (TYPE == LS_F16) {
            return load(part);
        } else if constexpr (TYPE != LS_Q8_0) {
            return staged().read(part * PART_BLOCKS + quarter(), shift);
        } else {
            const char *codes = block_in(part) + block_format<TYPE>::HEADER;
            loose_words<4> halves[2];
            halves[0].load(codes, quarter() / 2 * VEC16);
            halves[1].load(codes, (1 - quarter() / 2) * VEC16);
            cell_block out;
            block_format<TYPE>::dequantize(
                block_in(part), [&](int i) { return halves[i / 4].word(i % 4); }, shift, out);
            return out;
        }
    }

    METHOD void store(int part, const cell_block &block) const {
        const uint32_t *pairs = block.pairs;
#pragma unroll
        for (int i = 0; i < vec16s_in(part); i++) {
            vec16_at(part, i) = {pairs[i * 4], pairs[i * 4 + 1], pairs[i * 4 + 2], pairs[i * 4 + 3]};
        }
    }

    /* The sum of a part's squares within 2^-16, from the diagonal of the cells' products with each other. */
    METHOD float rough_squares(int part, const cell_block &block) const {
        float even[4] = {}, odd[4] = {};
#pragma unroll
        for (int i = 0; i < vec16s_in(part) * 4; i += 2) {
            mma_half_depth(even, block.pairs[i], block.pairs[i + 1], block.pairs[i]);
            mma_half_depth(odd, block.pairs[i], block.pairs[i + 1], block.pairs[i + 1]);
        }
        const int cell = lane / CELL_LANES;
        return __shfl_sync(ALL_LANES, cell % 2 ? even[1] + odd[3] : even[0] + odd[2], cell / 2, CELL_LANES);
    }

    /* The sum in the order that defines it. It goes through shared memory, since that order needs other lanes. */
    METHOD float exact_squares(int part, const cell_block &block) const {
        store(part, block);
        __syncwarp();
        const int number = part * PART_BLOCKS + lane / WARP_CELLS;
        const copied_cell<KEYS> cell = {smem_tiles, (key & -WARP_CELLS) + lane % WARP_CELLS};
        const float sum = cell.read(min(number, SIZE / LS_GROUP - 1), 0).squares(number < SIZE / LS_GROUP);
        __syncwarp();
        return __shfl_sync(ALL_LANES, sum, lane / CELL_LANES);
    }
};

/* Rounds one part of COUNT keys to their integers times 2^-24, as cell_block::round_key does. Only the exponent of the
 * sum of squares matters, so a rough sum serves unless it is close to a power of 4. */
template <typename Cell, int COUNT> DEVICE void convert_keys(const Cell (&cells)[COUNT], int part, float *units) {
    constexpr float MARGIN = 0x1p-14F;
    cell_block blocks[COUNT];
    int shifts[COUNT], exponents[COUNT];
    float sums[COUNT];
    bool is_doubtful = false;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        shifts[i] = cells[i].shift(part, part + 1);
        blocks[i] = cells[i].read(part, shifts[i]);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        sums[i] = cells[i].rough_squares(part, blocks[i]);
        exponents[i] = ls_key_exponent(sums[i] * (1 + MARGIN));
        is_doubtful |= (exponents[i] != ls_key_exponent(sums[i] * (1 - MARGIN))) | (exponents[i] > 0);
    }
    __syncwarp(); /* a lane's stores replace what others have read */
    float part_units[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        part_units[i] = ls_pow2(exponents[i] + shifts[i] + 24);
    }
    if (__builtin_expect(__any_sync(ALL_LANES, is_doubtful), 0)) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            part_units[i] = blocks[i].round_key(cells[i].exact_squares(part, blocks[i]), shifts[i]);
            exponents[i] = -24; /* which leaves them as they are */
        }
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        blocks[i].scale(-24 - exponents[i]);
        cells[i].store(part, blocks[i]);
        units[cells[i].key] = part_units[i];
    }
}

/* Where a key's factor lies in value_notes, so that one load gives a thread those for its 8 of 32 keys. */
DEVICE int factor_place(int key) {
    return (key & ~30) | (key & 6) << 2 | (key >> 2 & 6);
}

/* Leaves the f16 numbers of COUNT keys' values in place, and notes their exponents. A key's factor takes its numbers to
 * 1/256 of their integers. Where no f16 is so large, the numbers themselves are scaled. */
template <typename Cell, int COUNT> struct value_converter {
    static constexpr int LEAST_EXPONENT = -9, LIFT = 8;

    const Cell (&cells)[COUNT];
    int shifts[COUNT];
    uint32_t largest[COUNT] = {};

    /* Dequantizes them, and finds their largest magnitudes. */
    METHOD value_converter(const Cell (&own)[COUNT]) : cells(own) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            shifts[i] = cells[i].shift(0, Cell::PARTS);
        }
#pragma unroll
        for (int n = 0; n < Cell::PARTS * COUNT; n++) {
            const int part = n / COUNT, i = n % COUNT;
            const cell_block block = cells[i].read(part, shifts[i]);
#pragma unroll
            for (int pair = 0; pair < Cell::vec16s_in(part) * 4; pair++) {
                largest[i] = raise_pair<false>(largest[i], block.pairs[pair]);
            }
            if constexpr (Cell::IS_QUANTIZED) {
                __syncwarp(); /* a lane's stores replace what others have read */
                cells[i].store(part, block);
            }
        }
#pragma unroll
        for (uint32_t &bits : largest) {
            bits = largest_of_lanes<CELL_LANES>(max(bits & 0xFFFF, bits >> 16));
        }
    }

    template <typename Notes> METHOD void finish(Notes &notes) const {
        int exponents[COUNT];
        bool any_is_tiny = false;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            exponents[i] = ls_values_exponent(largest[i]);
            notes.exponents[cells[i].key] =
                exponents[i] == LS_VALUES_NOT_FINITE ? NOTED_NOT_FINITE : exponents[i] + shifts[i];
            exponents[i] = largest[i] ? exponents[i] : 0; /* any factor suits zeros */
            any_is_tiny |= exponents[i] < LEAST_EXPONENT;
        }
        if (__builtin_expect(any_is_tiny, 0)) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                const int lift = exponents[i] < LEAST_EXPONENT ? LIFT : 0;
#pragma unroll
                for (int part = 0; part < Cell::PARTS; part++) {
                    cell_block block = cells[i].load(part);
                    block.scale(lift);
                    cells[i].store(part, block);
                }
                exponents[i] += lift;
            }
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            notes.factors[factor_place(cells[i].key)] = static_cast<uint16_t>((6 - exponents[i] + 15) << 10);
        }
    }
};

/* Makes a warp's A operands for 16 values of 32 keys, with the bytes that ls_value_bytes gives. With x a number times
 * its factor, each step is one f16 FMA for two values:
 *
 *   nearest = 1536 + x           rounded to an integer h; the low byte of its bits is that of h
 *   rest    = 6 + x - h          rounded to 256ths; the low byte of its bits is the value's low byte
 *   high    = nearest + rest/13  adds 1 only where rest is 6.5, which that byte gives as -128 */
DEVICE value_bytes split_f16_values(const char *smem_tile, int vec16, uint4 factors, int lane) {
    constexpr uint32_t F16_1536 = 0x6600 * BOTH, F16_1542 = 0x6606 * BOTH, OVER_A_THIRTEENTH = 0x2CED * BOTH;
    const uint32_t of_pair[4] = {factors.x, factors.y, factors.z, factors.w};
    value_bytes bytes;
#pragma unroll
    for (int strip = 0; strip < 2; strip++) {
        value_square square;
        square.load(smem_tile + strip * 16 * SMEM_TILE_ROW, vec16, lane);
        uint32_t high[4], rest[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t factor = of_pair[2 * strip + i % 2];
            const uint32_t nearest = multiply_add_pairs(square.pairs[i], factor, F16_1536);
            rest[i] = multiply_add_pairs(square.pairs[i], factor, subtract_pairs(F16_1542, nearest));
            high[i] = multiply_add_pairs(rest[i], OVER_A_THIRTEENTH, nearest);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            bytes.high[2 * strip + i] = __byte_perm(high[2 * i], high[2 * i + 1], 0x6420);
            bytes.low[2 * strip + i] = __byte_perm(rest[2 * i], rest[2 * i + 1], 0x6420);
        }
    }
    return bytes;
}

#endif
