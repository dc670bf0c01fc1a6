/* The mma.sync GEMM in int8, for GeForce cards, where that runs at four times the rate of f16 with f32 sums. An
 * activation is two bytes, as byte_limbs.cuh explains. Q4_K takes two products, and Q6_K three. The sums are the same
 * integers as in f16. */
#include "kernels/cuda/gemm/byte_limbs.cuh"
#include "kernels/cuda/gemm/gemm_mma.cuh"

/* (value << LIMB_BITS) + addend. As a funnel shift it takes the integer pipe, which the multiplications leave free. */
DEVICE int32_t shift_and_add(int32_t value, int32_t addend) {
    return static_cast<int32_t>(__funnelshift_l(0, value, LIMB_BITS) + addend);
}

template <int TILES, int ACC, typename Change> DEVICE void change_each(int32_t (&acc)[TILES][ACC], Change change) {
#pragma unroll
    for (int i = 0; i < TILES * ACC; i++) {
        acc[i / ACC][i % ACC] = change(acc[i / ACC][i % ACC]);
    }
}

/* Calls add(limbs, first accumulator) for each 8 tokens, with a lane's vec16 of one of a quarter's two groups. */
template <int TOKENS, typename Adder> DEVICE void for_tokens(uint32_t first, int group, Adder add) {
    const char *tokens = shared_pointer<const char>(first ^ group * VEC16);
#pragma unroll
    for (int i = 0; i < TOKENS / GROUP_TOKENS; i++) {
        add(load_words(tokens + i * GROUP_TOKENS * SMEM_TILE_ROW), 4 * i);
    }
}

/* A weight's integer is its 4-bit code times its group's factor. So each group of 32 takes two MMAs over the codes as
 * they lie, and a multiplication by the factor. A high nibble is 16 times its code, and the factor of a low one is made
 * 16 times as large, so the accumulators hold 16 times the sums. */
template <int TILES, int TOKENS> struct q4_k_pass {
    static constexpr int TYPE = LS_Q4_K;
    static constexpr int STEP = ls_step_quarters(TOKENS);
    static constexpr int EXCESS = 16;
    static constexpr bool LOOPS = false;
    using sum = int32_t;

    k_quant_block<TYPE> halves[2][2];
    uint2 nibbles[STEP][2 * TILES];
    uint32_t all_factors[2 * TILES][2]; /* a byte for each group */

    METHOD q4_k_pass(const fragment_source (&rows)[TILES][2])
        : halves{{rows[0][0], rows[0][1]}, {rows[TILES - 1][0], rows[TILES - 1][1]}} {}

    /* A quarter is two groups, in the low and the high nibbles of 32 bytes. A lane takes eight neighbours of each. */
    METHOD void prepare(int quarter, int) {
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            k_quant_block<TYPE> &row = halves[half / 2][half % 2];
            nibbles[quarter % STEP][half] =
                reinterpret_cast<const uint2 *>(row.block + VEC16 + quarter * LS_GROUP)[row.fragment];
            if (quarter == 0) {
                const words head = load_words(row.block);
                all_factors[half][0] = head.at[1] & 0x3F3F3F3F;
                all_factors[half][1] = mask_and_set(head.at[3], 0x0F0F0F0F, head.at[1] >> 2 & 0x30303030);
            } else if (quarter + 1 == QUARTERS) {
                row.head = load_words(row.block);
                row.unpack_head();
                row.unit /= OPERAND_STEPS * EXCESS;
            }
        }
    }

    static METHOD void add_group(int32_t *acc, const uint32_t (&codes)[4], const int32_t (&factors)[2],
                                 const words &limbs) {
        int32_t high[4] = {};
        int32_t low[4] = {};
        mma_codes(high, codes, limbs.at[0], limbs.at[1]);
        mma_unsigned_bytes(low, codes, limbs.at[2], limbs.at[3]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            acc[i] += factors[i / 2] * shift_and_add(high[i], low[i]);
        }
    }

    /* With the groups unrolled, a K block would not fit the instruction cache. */
    template <typename Load>
    METHOD void multiply(int quarter, uint32_t tokens, int32_t (&acc)[TILES][TOKENS / 2], Load load) const {
#pragma unroll 1
        for (int group = 0; group < 2; group++) {
            uint32_t codes[TILES][4];
            int32_t factors[TILES][2];
#pragma unroll
            for (int half = 0; half < 2 * TILES; half++) {
                codes[half / 2][half % 2] = nibbles[quarter % STEP][half].x & 0x0F0F0F0FU << group * 4;
                codes[half / 2][half % 2 + 2] = nibbles[quarter % STEP][half].y & 0x0F0F0F0FU << group * 4;
                const uint32_t chooser = (group ? 1U : EXCESS) << (quarter % 2 * 2 + group) * 8;
                factors[half / 2][half % 2] = static_cast<int32_t>(__dp4a(all_factors[half][quarter / 2], chooser, 0U));
            }
            for_tokens<TOKENS>(tokens, group, [&](const words &limbs, int first) INLINED {
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    add_group(acc[tile] + first, codes[tile], factors[tile], limbs);
                }
                if (first % 16 == 4) {
                    load(2 * group + first / 16);
                }
            });
        }
    }

    template <typename Carry> static METHOD void carry(int32_t (&acc)[TILES][TOKENS / 2], Carry carry_sums) {
        change_each(acc, [](int32_t sixteenfold) { return sixteenfold >> 4; });
        carry_sums(acc);
        change_each(acc, [](int32_t carried) { return carried * EXCESS; });
    }

    static METHOD int32_t in_units(int32_t acc) {
        return acc;
    }
};

/* Q6_K's integers are rounded, so they do not factor. Each is split as 128 * high + low, like an activation. With the
 * products H of the high bytes, L of the low ones, and S of the sums of the two, Karatsuba's rule gives
 *
 *   sum = 128 * 127 * H + 128 * S - 127 * L.
 *
 * The accumulators hold that divided by -127, modulo 2^32, so that the MMAs add L to them directly. No two products of
 * bytes would do: both would need the same multiple of the weight, or of the activation, and a byte holds neither. */
template <int TILES, int TOKENS> struct q6_k_pass {
    static constexpr int TYPE = LS_Q6_K;
    static constexpr int STEP = ls_step_quarters(TOKENS);
    static constexpr bool LOOPS = true; /* or its code would not fit the instruction cache */
    static_assert(STEP == 1, "the loop takes a step for each quarter");
    static constexpr uint32_t DIVISOR = -127U;
    static constexpr uint32_t INVERSE = 0x10204081U;
    static_assert(DIVISOR * INVERSE == 1, "modulo 2^32");
    using sum = int32_t;

    struct row {
        int at; /* in shared memory */
        float unit = 0;

        METHOD row(fragment_source from) : at(static_cast<int>(shared_address(from.k_block))) {}
    };

    /* Of four weights. The high bytes are negated. */
    struct limbs {
        uint32_t high, low, sum;
    };

    row halves[2][2];
    uint32_t codes[STEP][2 * TILES][2][2]; /* eight neighbours in each group */
    uint32_t multipliers[STEP][2 * TILES]; /* one group in each half */

    METHOD q6_k_pass(const fragment_source (&rows)[TILES][2])
        : halves{{rows[0][0], rows[0][1]}, {rows[TILES - 1][0], rows[TILES - 1][1]}} {}

    METHOD void prepare(int quarter, int) {
        const int fragment = fresh_lane_index() % ROW_LANES;
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            row &of = halves[half / 2][half % 2];
            of.at = opaque(of.at);
            const char *block = shared_pointer<const char>(of.at);
            const char *eight = block + fragment * 8;
            loose_words<2> tops;
            tops.load(eight, 128 + quarter / 2 * LS_GROUP);
#pragma unroll
            for (int group = 0; group < 2; group++) {
                loose_words<2> nibbles;
                nibbles.load(eight, (quarter / 2 * 2 + group) * LS_GROUP);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const uint32_t top = tops.word(i, quarter % 2 * 4) << (4 - 2 * group) & 0x30303030U;
                    codes[quarter % STEP][half][group][i] =
                        mask_and_set(nibbles.word(i, quarter % 2 * 4), 0x0F0F0F0F, top);
                }
            }
            const char *factors = block + 192 + quarter * 4 + fragment / 2;
            const uint32_t two = byte_at(factors) | byte_at(factors + 2) << 16;
            multipliers[quarter % STEP][half] = factored_multipliers<TYPE>(numbers_of(two ^ 0x80 * BOTH, 8, 128));
            if (quarter + 1 == QUARTERS) {
                of.unit = factored_unit<TYPE>(half_at(block + 208), 1.0F / OPERAND_STEPS);
            }
        }
    }

    /* The bits of a small f16 count in steps of 2^-24, and the biases keep them positive and leave the low byte in two's
     * complement. `high` is the weight over -128, to the nearest, so `low` and `sum` lie within 70. */
    static METHOD limbs limbs_of(uint32_t four, uint32_t multiplier, uint32_t high_multiplier) {
        const mma_pairs centred = less(from_bytes(four), 32);
        const mma_pairs whole = scaled(centred, multiplier, 1024 * BOTH);
        const mma_pairs high = scaled(centred, high_multiplier, 256 * BOTH);
        const auto bytes = [&](uint32_t of_high) INLINED {
            return __byte_perm(whole.even + of_high * high.even, whole.odd + of_high * high.odd, 0x6240);
        };
        return {__byte_perm(high.even, high.odd, 0x6240), bytes(128), bytes(127)};
    }

    /* Unrolled, so many MMAs would be started at once that their sums would spill. */
    template <typename Load>
    METHOD void multiply(int quarter, uint32_t tokens, int32_t (&acc)[TILES][TOKENS / 2], Load) {
#pragma unroll 1
        for (int group = 0; group < 2; group++) {
            uint32_t high[TILES][4];
            uint32_t low[TILES][4];
            uint32_t sums[TILES][4];
#pragma unroll
            for (int half = 0; half < 2 * TILES; half++) {
                const uint32_t multiplier = permute(multipliers[quarter % STEP][half], 0, 0x1010 + 0x2222 * group);
                const uint32_t high_multiplier = multiply_pairs(multiplier, f16_pair(1, 128) | SIGNS);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const limbs four = limbs_of(codes[quarter % STEP][half][0][i], multiplier, high_multiplier);
                    codes[quarter % STEP][half][0][i] = codes[quarter % STEP][half][1][i];
                    high[half / 2][half % 2 + 2 * i] = four.high;
                    low[half / 2][half % 2 + 2 * i] = four.low;
                    sums[half / 2][half % 2 + 2 * i] = four.sum;
                }
            }
            for_tokens<TOKENS>(tokens, group, [&](const words &bytes, int first) INLINED {
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    auto &four = *reinterpret_cast<int32_t(*)[4]>(acc[tile] + first);
                    int32_t of_high[4] = {};
                    int32_t of_sums[4] = {};
                    mma_bytes(four, low[tile], bytes.at[2], bytes.at[3]);
                    mma_signed_bytes(of_high, high[tile], bytes.at[0], bytes.at[1]);
                    mma_bytes(of_sums, sums[tile], sums_of_limbs(bytes.at[0], bytes.at[2]),
                              sums_of_limbs(bytes.at[1], bytes.at[3]));
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        four[i] =
                            static_cast<int32_t>(shift_and_add(of_high[i], four[i]) + of_sums[i] * (128 * INVERSE));
                    }
                }
            });
        }
    }

    template <typename Carry> static METHOD void carry(int32_t (&acc)[TILES][TOKENS / 2], Carry carry_sums) {
        change_each(acc, [](int32_t divided) { return in_units(divided); });
        carry_sums(acc);
        change_each(acc, [](int32_t carried) { return static_cast<int32_t>(carried * INVERSE); });
    }

    static METHOD int32_t in_units(int32_t acc) {
        return static_cast<int32_t>(acc * DIVISOR);
    }
};

struct byte_products {
    static constexpr int TYPE_GROUP = ls_type_group_of(LS_Q4_K);

    static METHOD int lane_offset(int lane) {
        return smem_tile_offset(0, lane / ROW_LANES, byte_limbs_vec16(lane % ROW_LANES));
    }

    template <int TILES, int TOKENS, typename Visitor> static METHOD void with_pass(int type, Visitor visit) {
        if (type == LS_Q4_K) {
            visit(static_cast<q4_k_pass<TILES, TOKENS> *>(nullptr));
        } else if constexpr (TOKENS > 32) {
            visit(static_cast<q6_k_pass<TILES, TOKENS> *>(nullptr));
        }
    }
};

int launch_gemm_int8(const ls_matmul_args &args, const ls_launch_config *how) {
    return launch_products<byte_products>(args, how);
}
