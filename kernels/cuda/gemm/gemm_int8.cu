/* The mma.sync GEMM of Q4_K in int8, for GeForce cards, where that runs at four times the rate of f16 with f32 sums.
 * A weight's integer is its 4-bit code times its group's factor, and an activation is 256 * high + low in two bytes. So
 * each group of 32 takes two MMAs over the codes as they lie, and a multiplication by the factor. The sums are the same
 * integers as in f16. */
#include "kernels/cuda/gemm/byte_limbs.cuh"
#include "kernels/cuda/gemm/gemm_mma.cuh"

template <int TILES, int TOKENS> struct byte_product {
    static constexpr int TYPE = LS_Q4_K;
    static constexpr int STEP = ls_step_quarters(TOKENS);
    using sum = int32_t;

    k_quant_block<TYPE> halves[2][2];
    uint2 nibbles[STEP][2 * TILES];
    uint32_t both_factors[STEP][2 * TILES];

    METHOD byte_product(const fragment_source (&rows)[TILES][2])
        : halves{{rows[0][0], rows[0][1]}, {rows[TILES - 1][0], rows[TILES - 1][1]}} {}

    /* The factors of a quarter's two groups, in the low bytes. */
    static METHOD uint32_t factors_of(const char *block, int quarter) {
        const uint32_t first = half_at(block + 4 + quarter % 2 * 2);
        return quarter < 2 ? first & 0x3F3F : (half_at(block + 12 + quarter % 2 * 2) & 0x0F0F) | (first >> 2 & 0x3030);
    }

    /* Adds one group for 8 tokens. `limbs` has a lane's eight high bytes and then its eight low ones. */
    static METHOD void add_group(int32_t *acc, const uint32_t (&codes)[4], const int32_t (&factors)[2],
                                 const words &limbs) {
        int32_t high[4] = {};
        int32_t low[4] = {};
        mma_signed_bytes(high, codes, limbs.at[0], limbs.at[1]);
        mma_bytes(low, codes, limbs.at[2], limbs.at[3]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            acc[i] += factors[i / 2] * (high[i] * 256 + low[i]);
        }
    }

    /* A quarter is two groups, in the low and the high nibbles of 32 bytes. A lane takes eight neighbours of each. */
    METHOD void prepare(int quarter, int) {
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            k_quant_block<TYPE> &row = halves[half / 2][half % 2];
            nibbles[quarter % STEP][half] =
                reinterpret_cast<const uint2 *>(row.block + VEC16 + quarter * LS_GROUP)[row.fragment];
            both_factors[quarter % STEP][half] = factors_of(row.block, quarter);
            if (quarter + 1 == QUARTERS) {
                row.head = load_words(row.block);
                row.unpack_head();
                row.unit /= OPERAND_STEPS;
            }
        }
    }

    template <typename Load>
    METHOD void multiply(int quarter, uint32_t first, int32_t (&acc)[TILES][TOKENS / 2], Load load) const {
        const int lane = fresh_lane();
        const uint32_t lane_at = first + smem_tile_offset(0, lane / ROW_LANES, byte_limbs_vec16(lane % ROW_LANES));
        load(0);
        load(1);
        /* Unrolled, so many MMAs would be started at once that their sums would spill. */
#pragma unroll 1
        for (int group = 0; group < 2; group++) {
            uint32_t codes[TILES][4];
            int32_t factors[TILES][2];
#pragma unroll
            for (int half = 0; half < 2 * TILES; half++) {
                codes[half / 2][half % 2] = nibbles[quarter % STEP][half].x >> group * 4 & 0x0F0F0F0F;
                codes[half / 2][half % 2 + 2] = nibbles[quarter % STEP][half].y >> group * 4 & 0x0F0F0F0F;
                factors[half / 2][half % 2] =
                    static_cast<int32_t>(permute(both_factors[quarter % STEP][half], 0, 0x4440 + group));
            }
            const char *tokens = shared_pointer<const char>(lane_at ^ group * VEC16);
#pragma unroll
            for (int i = 0; i < TOKENS / GROUP_TOKENS; i++) {
                const words limbs = load_words(tokens + i * GROUP_TOKENS * SMEM_TILE_ROW);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    add_group(acc[tile] + 4 * i, codes[tile], factors[tile], limbs);
                }
            }
        }
    }

    static METHOD int32_t carry(int32_t low_sum, float scale) {
        return is_refined(scale) ? ls_round_low_sum(low_sum) : 0;
    }
};

struct byte_products {
    static constexpr int TYPE_GROUP = ls_type_group_of(LS_Q4_K);

    template <int TILES, int TOKENS, typename Visitor> static METHOD void with_product(int, Visitor visit) {
        visit(static_cast<byte_product<TILES, TOKENS> *>(nullptr));
    }
};

int launch_gemm_int8(const ls_matmul_args &args, const ls_launch_config *how) {
    return launch_products<byte_products>(args, how);
}
