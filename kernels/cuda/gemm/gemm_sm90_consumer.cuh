/* The consumer warps of the sm_90 GEMM, as the policies of mainloop.cuh. Each dequantizes a warp tile of weights, and
 * four of them make a wgmma. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_CONSUMER_CUH
#define LS_CUDA_GEMM_GEMM_SM90_CONSUMER_CUH

#include "kernels/cuda/gemm/gemm_sm90_shared.cuh"
#include "kernels/cuda/gemm/mainloop.cuh"

#include <type_traits>

#ifdef LSX_CLOCK
static __device__ uint32_t lsx_marks[2][1024];
#define LSX_MARK(n) warp.mark(n)
#else
#define LSX_MARK(n)
#endif

/* The two consumer warpgroups take turns at the tensor cores, with a named barrier for each. Left to themselves, they
 * would multiply at the same time, and then both leave the tensor cores idle. */
struct tensor_core_turns {
    int warpgroup;

    METHOD void take() const {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(CONSUMERS) : "memory");
    }

    METHOD void pass() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup), "n"(CONSUMERS) : "memory");
    }
};

template <int WEIGHT_TYPE, typename Consumer> struct wgmma_product {
    static constexpr int TYPE = WEIGHT_TYPE;
    static constexpr int ACC = Consumer::ACC;
    static constexpr int TOKENS = 2 * ACC;
    static constexpr bool MINIMUMS = ls_has_minimums(TYPE);
    static constexpr bool IS_FLOAT = ls_rule_of(TYPE) == LS_FLOAT_RULE;
    using format = k_block_format<TYPE>;

    Consumer &warp;
    int lane;
    int starts[2]; /* the offset of the lane's row in a stage, plus the misalignment of that row's first K block */
    k_block_units<MINIMUMS> block_units;
    uneven_rows<TYPE> uneven_block;
    float minimums[2][32];

    static constexpr METHOD int chunk_of(int count) {
        return count > 32 ? count / 2 : count;
    }

    /* Without opaque, the compiler would compute every type's addresses once, and keep them all in registers. */
    METHOD wgmma_product(Consumer &consumer, const warp_tile &rows) : warp(consumer), lane(opaque(lane_index())) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const char *row = rows.weights_of(warp.work.expert_tile.expert, half, lane / ROW_LANES);
            starts[half] = (stage_row(rows.gated, STAGE_ROWS, warp.index % STAGE_WARP_TILES, half) + lane / ROW_LANES) *
                               K_BLOCK_PITCH<TYPE> +
                           low_bits(row, format::IS_ALIGNED ? 0 : VEC16 - 1);
        }
    }

    METHOD fragment_source row(int half) const {
        const int start = starts[half];
        const int at =
            format::IS_ALIGNED ? start : (start & -VEC16) | ((start + warp.work.k_block * format::BYTES) & (VEC16 - 1));
        return {warp.stage() + at, lane % ROW_LANES, warp.codebook()};
    }

    /* The weights of a pass over a K block. The registers hold STEP quarters of them, and at first the first ones. */
    template <limb_pass PASS, int HELD> struct operands {
        static constexpr int STEP = HELD;

        std::conditional_t<ls_is_wide_float(TYPE) && STEP == QUARTERS, holding_dequantizer<TYPE>, dequantizer<TYPE>>
            halves[2];
        uint32_t a[STEP][QUARTER_MMAS][4];

        METHOD operands(const wgmma_product &product) : halves{product.row(0), product.row(1)} {
            dequantize(0);
        }

        METHOD void dequantize(int first) {
#pragma unroll
            for (int i = 0; i < STEP; i++) {
                fetch_quarter(halves, first + i);
                dequantize_quarter<PASS == LOW_WEIGHTS>(halves, first + i, a[i]);
            }
            fence_operand(a);
        }
    };

    template <typename Operands> METHOD void take_units(const Operands &weights) {
        block_units = weights.halves;
        uneven_block = weights.halves;
        if constexpr (MINIMUMS) {
            fence_operand(block_units.minimums);
        }
    }

    template <int CHUNK> METHOD void start_minimums(int chunk) {
        if constexpr (MINIMUMS) {
            wgmma_anew<2 * CHUNK>(minimums[chunk], block_units.minimums,
                                  strip_descriptor(warp.headers.sums(0) + chunk * 2 * CHUNK * VEC16, TOKENS * VEC16));
        }
    }

    /* One pass over a K block. The low limbs of float weights meet the same smem tiles as the high ones,
     * so those stay. The sums over the minimums take the registers of operands that are done with. */
    template <limb_pass PASS, bool KEEPS, typename Operands, int COUNT>
    METHOD void run_pass(Operands &weights, float (&acc)[COUNT]) {
        constexpr int STEP = Operands::STEP;
        pipeline_state<MOST_SMEM_TILES> tiles = warp.smem_tiles;
        uint32_t in_use = 0;
        const auto release = [&](uint32_t barrier) INLINED {
            if constexpr (PASS != LOW_WEIGHTS) {
                warp.release_smem_tile(barrier);
            }
        };
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++, tiles.advance()) {
            const bool is_last = quarter + 1 == QUARTERS;
            if (quarter > 0 && quarter % STEP == 0) {
                weights.dequantize(quarter);
            }
            if (STEP < QUARTERS && PASS == HIGH_LIMBS && is_last) {
                take_units(weights);
            }
            if (quarter == 0) {
                LSX_MARK(2);
            }
            tiles.wait_full();
            if (Consumer::TAKES_TURNS && quarter == 0) {
                LSX_MARK(3);
                warp.turns().take();
                LSX_MARK(4);
            }
            wgmma_fence();
#pragma unroll
            for (int s = 0; s < QUARTER_MMAS; s++) {
                const uint64_t b = smem_tile_descriptor_from(warp.descriptor_of(tiles.stage) + s * 2);
                const uint32_t(&a)[4] = weights.a[quarter % STEP][s];
                KEEPS || quarter || s ? wgmma<2 * COUNT>(acc, a, b) : wgmma_anew<2 * COUNT>(acc, a, b);
            }
            if (PASS == HIGH_LIMBS && is_last) {
                start_minimums<chunk_of(COUNT)>(0);
            }
            wgmma_commit();
            if (Consumer::TAKES_TURNS && quarter == (STEP == 1 ? 0 : warp.layout.lsx_turn)) {
                warp.turns().pass();
            }
            if (quarter % STEP > 0) {
                wgmma_wait<1>();
                release(in_use);
            }
            in_use = tiles.empty();
            if ((quarter + 1) % STEP == 0) {
                wgmma_wait<0>();
                release(in_use);
            }
        }
        fence_operand(acc);
        LSX_MARK(5);
        if constexpr (PASS != LOW_WEIGHTS) {
            warp.smem_tiles = tiles;
        }
    }

    /* Dequantizes a quarter at a time, and anew for each pass, which takes the fewest registers. */
    template <typename Carry, typename Rescale>
    METHOD void multiply_in_quarters(bool refines, Carry carry, Rescale rescale) {
        float acc[1][ACC] = {};
        if (__builtin_expect(refines, Consumer::TAKES_TURNS)) {
            operands<HIGH_LIMBS, 1> high(*this);
            run_pass<LOW_ACTIVATIONS, false>(high, acc[0]);
            if constexpr (IS_FLOAT) {
                operands<LOW_WEIGHTS, 1> low(*this);
                run_pass<LOW_WEIGHTS, true>(low, acc[0]);
            }
            carry(acc);
        }
        operands<HIGH_LIMBS, 1> weights(*this);
        fence_operand(acc);
        run_pass<HIGH_LIMBS, true>(weights, acc[0]);
        warp.release_stage();
        rescale(acc);
    }

    template <int WIDTH, typename Operands, typename Rescale>
    METHOD void multiply_unrefined(Operands &weights, Rescale rescale) {
        float acc[1][WIDTH / 2];
        run_pass<HIGH_LIMBS, false>(weights, acc[0]);
        rescale(acc);
    }

    /* Dequantizes the whole K block before its turn, so that its wgmmas follow one another without a gap. */
    template <typename Carry, typename Rescale>
    METHOD void multiply_at_once(bool refines, Carry carry, Rescale rescale) {
        operands<HIGH_LIMBS, QUARTERS> weights(*this);
        take_units(weights);
        warp.release_stage();
        const int width = width_of<TOKENS>(warp.work);
        if (__builtin_expect(refines, 0)) {
            float acc[1][ACC];
            run_pass<LOW_ACTIVATIONS, false>(weights, acc[0]);
            carry(acc);
            fence_operand(acc);
            run_pass<HIGH_LIMBS, true>(weights, acc[0]);
            rescale(acc);
        } else if (width == TOKENS) {
            multiply_unrefined<TOKENS>(weights, rescale);
        } else if (width == TOKENS / 2) {
            multiply_unrefined<TOKENS / 2>(weights, rescale);
        } else {
            multiply_unrefined<TOKENS / 4 * 3>(weights, rescale);
        }
    }

    template <typename Carry, typename Rescale> METHOD void multiply(Carry carry, Rescale rescale) {
        LSX_MARK(0);
        warp.stages.wait_full();
        const bool refines = warp.headers.wait_and_vote(warp.work.expert_tile.count);
        LSX_MARK(1);
        if constexpr (!Consumer::TAKES_TURNS) {
            multiply_in_quarters(refines, carry, rescale);
        } else if constexpr (IS_FLOAT) {
            __builtin_expect(refines, 0) ? multiply_in_quarters(true, carry, rescale)
                                         : multiply_at_once(false, carry, rescale);
        } else {
            multiply_at_once(refines, carry, rescale);
        }
    }

    METHOD k_block_units<MINIMUMS> units(int) const {
        return block_units;
    }

    METHOD uneven_rows<TYPE> uneven(int) const {
        return uneven_block;
    }

    /* The second chunk is in the tensor cores while the first is scaled. */
    template <int COUNT, int CHUNK>
    METHOD void sum_minimums(int first, const k_block_units<MINIMUMS> (&)[1], float (&sums)[1][CHUNK]) {
        if (first > 0) {
            wgmma_wait<0>();
        }
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            fence_operand(minimums[first / CHUNK][i]);
            sums[0][i] = minimums[first / CHUNK][i];
        }
        if (first + CHUNK < COUNT) {
            wgmma_fence();
            start_minimums<CHUNK>(1);
            wgmma_commit();
        }
    }
};

template <int TYPE_GROUP, int TOKENS> struct consumer {
    static constexpr int TILES = 1;
    static constexpr int ACC = TOKENS / 2;
    static constexpr int TOTAL_PITCH = ls_total_is_shared(TOKENS, ls_is_wide_group(TYPE_GROUP)) ? CONSUMERS : 1;
    static constexpr bool TAKES_TURNS = ls_tile_blocks(LS_GEMM_SM90, TOKENS) == 1;

    const ls_matmul_args &arguments;
    const kernel_context &context;
    const job_layout &layout;
    pipeline_state<MOST_SMEM_TILES> smem_tiles;
    pipeline_state<MOST_STAGES> stages;
    header_pipeline<TOKENS> headers;
    char *memory; /* from the first smem tile on */
    int index;    /* of the warp */
    tile_job work = {};
#ifdef LSX_CLOCK
    int marks = 0;
    METHOD void mark(int n) {
        uint32_t now;
        asm volatile("mov.u32 %0, %%clock;" : "=r"(now)::"memory");
        store_if(blockIdx.x == 0 && threadIdx.x % WARPGROUP == 0 && marks < 1024,
                 reinterpret_cast<float *>(lsx_marks[threadIdx.x / WARPGROUP] + marks), ls_from_bits(now << 3 | n));
        marks++;
    }
#endif

    METHOD const ls_matmul_args &args() const {
        return arguments;
    }

    METHOD const kernel_context &ctx() const {
        return context;
    }

    METHOD const job_layout &jobs() const {
        return layout;
    }

    METHOD tile_job job() const {
        return work;
    }

    METHOD tile_job &place() {
        return work;
    }

    METHOD int first_tile() const {
        return index;
    }

    static METHOD int first_token() {
        return 0;
    }

    METHOD uint32_t scales() const {
        return headers.scales();
    }

    METHOD float4 *shared_total() const {
        return reinterpret_cast<float4 *>(memory + arguments.memory.total_at) + threadIdx.x;
    }

    METHOD const char *stage() const {
        return memory + arguments.memory.smem_tiles * gemm_loads::smem_tile_bytes(TOKENS) +
               stages.stage * arguments.memory.stage_bytes;
    }

    METHOD const char *codebook() const {
        return memory + arguments.memory.codebook_at;
    }

    /* The low word of an smem tile's descriptor. */
    METHOD uint32_t descriptor_of(int smem_tile) const {
        return static_cast<uint32_t>(smem_tile_descriptor(shared_address(memory))) +
               smem_tile * (gemm_loads::smem_tile_bytes(TOKENS) / VEC16);
    }

    METHOD tensor_core_turns turns() const {
        return {index * WARP / WARPGROUP};
    }

    /* Arrives at the empty barrier in every block of the cluster, since each produces a part of the smem tile. */
    METHOD void release_smem_tile(uint32_t barrier) const {
        mbarrier_arrive_in_cluster(barrier, (lane_index() & (layout.cluster - 1)) | (blockIdx.x & 2 * layout.lsx_quad),
                                   lane_index() < layout.cluster);
    }

    METHOD void release_stage() {
        mbarrier_arrive_if(true, stages.empty());
        if constexpr (TOKENS == 128) {
            mbarrier_arrive_in_cluster(stages.empty(), (blockIdx.x & 3) ^ 2, layout.lsx_quad && lane_index() == 0);
        }
        stages.advance();
        stages.advance();
    }

    METHOD void end_k_block() {
        headers.release();
    }

    template <typename Visitor> METHOD void with_product(Visitor visit) {
        const warp_tile rows(arguments, layout.tiles, work.row_tile, ROWS, index);
        with_weight_type<TYPE_GROUP>(rows.part->type,
                                     [&](auto tag) INLINED { visit(wgmma_product<tag.value, consumer>(*this, rows)); });
    }

    /* The first warpgroup has the first turn, and takes back the last. */
    METHOD void run() {
        stages.advance_if(turns().warpgroup == 1);
        if (TAKES_TURNS && turns().warpgroup == 1) {
            turns().pass();
        }
        for_each_job(arguments, context, layout, [&](const tile_job &next) INLINED {
            work = next;
#ifdef LSX_CLOCK
            mark(6);
#endif
            mainloop<consumer>{*this}.run();
#ifdef LSX_CLOCK
            mark(7);
#endif
        });
        if (TAKES_TURNS && turns().warpgroup == 0) {
            turns().take();
        }
    }
};

#endif
