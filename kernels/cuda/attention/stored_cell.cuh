/* Reads the cells of a KV cache, in each of its types, as blocks of f16 numbers. */
#ifndef LS_CUDA_ATTENTION_STORED_CELL_CUH
#define LS_CUDA_ATTENTION_STORED_CELL_CUH

#include "kernels/cuda/attention/cell.cuh"

/* The kind of a cache is its type, or this for floats that cannot be read in whole, aligned vec16s. */
constexpr int LOOSE_FLOATS = LS_TYPE_UNKNOWN;

DEVICE int kind_of(const ls_view &cache, const char *head) {
    const bool is_aligned = (low_bits(head, VEC16 - 1) | cache.nb[1] | cache.ne[0] * 2) % VEC16 == 0;
    return is_aligned || ls_is_quantized(static_cast<int>(cache.type)) ? static_cast<int>(cache.type) : LOOSE_FLOATS;
}

template <int KIND_> struct cache_kind { static constexpr int KIND = KIND_; };

template <typename Visitor> DEVICE void with_cache_kind(int kind, Visitor visit) {
#define LS_VISIT(name)                                                                                                 \
    case LS_##name: visit(cache_kind<LS_##name>()); break;
    switch (kind) {
        LS_CACHE_TYPES(LS_VISIT)
    default: visit(cache_kind<LOOSE_FLOATS>());
    }
#undef LS_VISIT
}

/* A quantized block: a scale, perhaps a minimum, perhaps 32 fifth bits, then 16 bytes of nibbles or 32 bytes. */
template <int TYPE> struct block_format {
    static constexpr bool HAS_MINIMUM = TYPE == LS_Q4_1 || TYPE == LS_Q5_1;
    static constexpr bool HAS_FIFTH = TYPE == LS_Q5_0 || TYPE == LS_Q5_1;
    static constexpr int HEADER = HAS_MINIMUM ? 4 : 2;
    static constexpr int WORDS = TYPE == LS_Q8_0 ? 8 : 4 + HAS_FIFTH;
    static constexpr float ZERO = 1024 + (TYPE == LS_Q8_0 ? 128 : HAS_MINIMUM ? 0 : HAS_FIFTH ? 16 : 8);

    static METHOD uint32_t largest(const char *block) {
        const uint32_t bits = max(half_at(block) & 0x7FFF, HAS_MINIMUM ? half_at(block + 2) & 0x7FFF : 0);
        return ls_bits(f16_of_pair(bits, 0));
    }

    /* word(i) gives four of the bytes that follow the header. The shift goes on the codes, where it is exact. */
    template <typename Words> static METHOD void dequantize(const char *block, Words word, int shift, cell_block &out) {
        const float in = ls_pow2(-shift);
        const uint32_t step = pack_f16(in, in);
        const uint32_t zero = pack_f16(-ZERO * in, -ZERO * in);
        const uint32_t scale = both(half_at(block), 0);
        const float minimum = HAS_MINIMUM ? f16_of_pair(half_at(block + 2), 0) * in : 0.0F;
#pragma unroll
        for (int i = 0; i < LS_GROUP / 2; i++) {
            const int n = i / 2;
            const uint32_t fifth = HAS_FIFTH ? spread_fifth_bits(word(0) >> n * 4) : 0;
            const uint32_t four =
                TYPE == LS_Q8_0 ? word(n) ^ 0x80808080U : (word(HAS_FIFTH + n % 4) >> n / 4 * 4 & 0x0F0F0F0F) | fifth;
            const uint32_t q = multiply_add_pairs(__byte_perm(four, F16_1024, i % 2 ? 0x5352 : 0x5150), step, zero);
            const auto wide = [&](int half) { return fmaf(f16_of_pair(q, half), f16_of_pair(scale, 0), minimum); };
            out.pairs[i] = HAS_MINIMUM ? pack_f16(wide(0), wide(1)) : multiply_pairs(q, scale);
        }
    }
};

/* Quantized blocks are staged in the smem tile where their numbers will go, and there within the rows of the same eight
 * cells. A cell's two blocks start up to 14 bytes into their first vec16, and a dequantizer reads a word past them. An
 * odd number of vec16s from one cell to the next spreads them over the banks. */
constexpr int SMEM_TILE_BLOCKS = SMEM_TILE_VEC16S / BLOCK_VEC16S;
constexpr int STAGED_PITCH = 7 * VEC16;
static_assert(14 + SMEM_TILE_BLOCKS * ls_block_bytes(LS_Q8_0) + LS_OVERREAD <= STAGED_PITCH, "the largest must fit");

DEVICE int staged_offset(int key) {
    return (key & -WARP_CELLS) * SMEM_TILE_ROW + (key & (WARP_CELLS - 1)) * STAGED_PITCH;
}

/* A quantized cell that has been staged in smem tiles of KEYS rows, or in one piece if KEYS is 0. `skew` is the remainder
 * of its address in the cache by 16. */
template <int TYPE, int KEYS> struct staged_cell {
    using format = block_format<TYPE>;

    const char *first;
    int size, skew;

    METHOD const char *block_at(int block) const {
        constexpr unsigned BYTES = ls_block_bytes(TYPE);
        const unsigned number = min(block, static_cast<int>(static_cast<unsigned>(size) / LS_GROUP) - 1);
        if constexpr (KEYS == 0) {
            return first + number * BYTES;
        }
        const unsigned smem_tile = number / SMEM_TILE_BLOCKS;
        return first + (smem_tile * KEYS * SMEM_TILE_ROW + (skew + smem_tile * SMEM_TILE_BLOCKS * BYTES) % VEC16 +
                        number % SMEM_TILE_BLOCKS * BYTES);
    }

    /* The shift that the parts from `part` up to `end` share. */
    METHOD int shift(int part, int end) const {
        uint32_t bits = format::largest(block_at(block_of_lane(part)));
#pragma unroll 1
        while (__builtin_expect(++part < end, 0)) {
            bits = max(bits, format::largest(block_at(block_of_lane(part))));
        }
        const uint32_t shifted = __ballot_sync(ALL_LANES, ls_cell_shift(TYPE, bits)); /* quicker than two shuffles */
        return shifted >> lane_index() % WARP_CELLS & 0x01010101 ? LS_LARGE_SCALE_SHIFT : 0;
    }

    METHOD cell_block read(int block, int shift) const {
        loose_words<format::WORDS> bytes;
        bytes.load(block_at(block) + format::HEADER);
        cell_block out;
        format::dequantize(
            block_at(block), [&](int i) { return bytes.word(i); }, shift, out);
        return out;
    }
};

/* A cell of f32, of bf16 or of loose floats, where it lies in the cache. */
template <int KIND> struct float_cell {
    const char *cell;
    int size, type;

    /* Elements past the end are zeros. */
    METHOD void load(int vec16, float (&x)[VEC16_ELEMENTS]) const {
        const int first = vec16 * VEC16_ELEMENTS;
        uint4 loaded[2] = {};
#pragma unroll
        for (int i = 0; KIND != LOOSE_FLOATS && i < ls_block_bytes(KIND) / 2; i++) {
            load_if(first < size, cell + first * ls_block_bytes(KIND) + i * VEC16, loaded[i]);
        }
        const uint32_t bits[] = {loaded[0].x, loaded[0].y, loaded[0].z, loaded[0].w,
                                 loaded[1].x, loaded[1].y, loaded[1].z, loaded[1].w};
#pragma unroll
        for (int i = 0; i < VEC16_ELEMENTS; i++) {
            if constexpr (KIND == LOOSE_FLOATS) {
                x[i] = first + i < size ? ls_load_float(type, cell + (first + i) * (type == LS_F32 ? 4 : 2)) : 0.0F;
            } else {
                x[i] = KIND == LS_F32 ? ls_from_bits(bits[i])
                                      : ls_from_bf16(static_cast<uint16_t>(bits[i / 2] >> i % 2 * 16));
            }
        }
    }

    /* The shift that the parts from `part` up to `end` share. */
    METHOD int shift(int part, int end) const {
        uint32_t bits = 0;
#pragma unroll 1
        for (; part < end; part++) {
#pragma unroll(KIND == LOOSE_FLOATS ? 1 : BLOCK_VEC16S)
            for (int i = 0; i < BLOCK_VEC16S; i++) {
                float x[VEC16_ELEMENTS];
                load(block_of_lane(part) * BLOCK_VEC16S + i, x);
#pragma unroll
                for (const float element : x) {
                    bits = ls_larger_magnitude(bits, element);
                }
            }
        }
        return ls_cell_shift(KIND == LOOSE_FLOATS ? type : KIND, largest_of_cell(bits));
    }

    /* The vec16s enter at the end and move down, so that the loop can stay rolled. */
    METHOD cell_block read(int block, int shift) const {
        cell_block out;
#pragma unroll(KIND == LOOSE_FLOATS ? 1 : BLOCK_VEC16S)
        for (int i = 0; i < BLOCK_VEC16S; i++) {
#pragma unroll
            for (int pair = 4; pair < LS_GROUP / 2; pair++) {
                out.pairs[pair - 4] = out.pairs[pair];
            }
            float x[VEC16_ELEMENTS];
            load(block * BLOCK_VEC16S + i, x);
#pragma unroll
            for (float &element : x) {
                element *= ls_pow2(-shift);
            }
            out.set(BLOCK_VEC16S - 1, pack_vec16(x));
        }
        return out;
    }
};

#endif
