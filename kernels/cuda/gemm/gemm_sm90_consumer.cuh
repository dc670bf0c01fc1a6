/* The consumer warps of the sm_90 GEMM. Each dequantizes a warp tile of weights, and four of them make a wgmma. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_CONSUMER_CUH
#define LS_CUDA_GEMM_GEMM_SM90_CONSUMER_CUH

#include "kernels/cuda/gemm/gemm_sm90_shared.cuh"

#include <type_traits>

#ifndef LS_TURN_QUARTER
#define LS_TURN_QUARTER 1
#endif

enum limb_pass { HIGH_LIMBS, LOW_ACTIVATIONS, LOW_WEIGHTS };

template <int TOKENS> struct consumer {
    static constexpr int ACC = TOKENS / 2;
    static constexpr int MINIMUM_ACC = ACC < 32 ? ACC : 32;
    /* A warpgroup leaves the tensor cores idle between K blocks, so the two keep half a K block apart. */
    static constexpr bool TAKES_TURNS = TOKENS > 32 && LS_TURN_QUARTER >= 0;

    const job_layout &layout;
    const ls_tile_memory &memory;
    pipeline_state<MOST_SMEM_TILES> smem_tiles;
    pipeline_state<MOST_STAGES> stages;
    header_pipeline<TOKENS> headers;
    uint64_t first_smem_tile;
    const char *first_stage, *codebook;
    int warp;

    METHOD void wait_turn() const {
        if (TAKES_TURNS) {
            sync_among<CONSUMERS>(1 + warp / 4);
        }
    }

    METHOD void pass_turn() const {
        if (TAKES_TURNS) {
            arrive_among<CONSUMERS>(2 - warp / 4);
        }
    }

    /* `start` is the offset of the lane's row in a stage, plus the misalignment of that row's first K block. */
    template <int TYPE> METHOD fragment_source source_of(int start, int k_block, int fragment) const {
        using format = k_block_format<TYPE>;
        const int row_at = format::IS_ALIGNED ? start : (start & -VEC16) | ((start + k_block * format::BYTES) & 15);
        return fragment_source{first_stage + stages.stage * memory.stage_bytes + row_at, fragment, codebook};
    }

    /* Arrives at the empty barrier in every block of the cluster, since each produces a part of the smem tile. */
    METHOD void release_smem_tile(uint32_t barrier) const {
        mbarrier_arrive_in_cluster(barrier, lane_index() & (layout.cluster - 1), lane_index() < layout.cluster);
    }

    METHOD float2 scales_of(int i) const {
        return shared_pointer<const float2>(headers.scales())[i / 4 * 4 + lane_index() % 4];
    }

    /* Starts the wgmmas of one limb of a K block. A quarter is dequantized while the one before it is in the tensor
     * cores. Returns the empty barrier of the last smem tile, which is still in use. */
    template <limb_pass PASS, bool HOLDS, typename Dequantizer>
    METHOD uint32_t start_wgmmas(Dequantizer (&halves)[2], pipeline_state<MOST_SMEM_TILES> &tiles, float (&acc)[ACC],
                                 bool keep) {
        uint32_t a[2][QUARTER_MMAS][4];
        uint32_t in_use = 0;
        fetch_quarter(halves, 0);
        dequantize_quarter<PASS == LOW_WEIGHTS>(halves, 0, a[0]);
        fence_operand(acc);
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            fence_operand(a[quarter % 2]);
            if (PASS == HIGH_LIMBS && quarter == (HOLDS ? 0 : QUARTERS - 1)) {
                mbarrier_arrive_if(true, stages.empty());
            }
            if (quarter + 1 < QUARTERS) {
                fetch_quarter(halves, quarter + 1);
            }
            if (PASS == HIGH_LIMBS && quarter == 0) {
                wait_turn();
            }
            tiles.wait_full();
            const uint64_t smem_tile = first_smem_tile + tiles.stage * (TOKENS * SMEM_TILE_ROW / VEC16);
            wgmma_fence();
#pragma unroll
            for (int s = 0; s < QUARTER_MMAS; s++) {
                wgmma(acc, a[quarter % 2][s], smem_tile + s * 2, quarter || s || keep);
            }
            wgmma_commit();
            if (PASS == HIGH_LIMBS && quarter == LS_TURN_QUARTER) {
                pass_turn();
            }
            if (quarter > 0) {
                wgmma_wait<1>();
                if (PASS != LOW_WEIGHTS) {
                    release_smem_tile(in_use);
                }
            }
            if (quarter + 1 < QUARTERS) {
                dequantize_quarter<PASS == LOW_WEIGHTS>(halves, quarter + 1, a[(quarter + 1) % 2]);
            }
            in_use = tiles.empty();
            tiles.advance();
        }
        return in_use;
    }

    /* Leaves in the accumulators what the low limbs carry into them. The low limbs of float weights meet the same smem
     * tiles as the high ones, so those stay. */
    template <int TYPE> METHOD void find_carries(const fragment_source (&rows)[2], float (&acc)[ACC]) {
        dequantizer<TYPE> halves[2] = {rows[0], rows[1]};
        const uint32_t in_use = start_wgmmas<LOW_ACTIVATIONS, false>(halves, smem_tiles, acc, false);
        wgmma_wait<0>();
        fence_operand(acc);
        release_smem_tile(in_use);
        if constexpr (ls_rule_of(TYPE) == LS_FLOAT_RULE) {
            pipeline_state<MOST_SMEM_TILES> ahead = smem_tiles;
            start_wgmmas<LOW_WEIGHTS, false>(halves, ahead, acc, true);
            wgmma_wait<0>();
            fence_operand(acc);
        }
#pragma unroll
        for (int i = 0; i < ACC; i++) {
            acc[i] = carry_of(acc[i], i % 2 ? scales_of(i).y : scales_of(i).x);
        }
    }

    METHOD void start_minimums(const uint32_t (&minimums)[4], int first, float (&sums)[MINIMUM_ACC]) const {
        fence_operand(sums);
        wgmma_fence();
        wgmma(sums, minimums, strip_descriptor(headers.sums(0) + 2 * first * VEC16, TOKENS * VEC16), false);
        wgmma_commit();
    }

    /* Adds a K block to its K slice. No wgmma is in flight from one K block to the next, because ptxas would then
     * reserve its operands' registers for the whole kernel, for each type. */
    template <int TYPE>
    METHOD void add_k_block(const fragment_source (&rows)[2], float (&acc)[ACC], float (&slice)[ACC]) {
        constexpr bool MINIMUMS = ls_has_minimums(TYPE);
        constexpr bool HOLDS = ls_type_group_of(TYPE) == LS_TYPE_GROUP_HALVES;
        const bool refines = headers.wait_and_vote();
        stages.wait_full();
        if (__builtin_expect(refines, 0)) {
            find_carries<TYPE>(rows, acc);
        }
        std::conditional_t<HOLDS, holding_dequantizer<TYPE>, dequantizer<TYPE>> halves[2] = {rows[0], rows[1]};
        const uint32_t in_use = start_wgmmas<HIGH_LIMBS, HOLDS>(halves, smem_tiles, acc, refines);
        k_block_units<MINIMUMS> units(halves);
        float minimums[MINIMUM_ACC] = {};
        if constexpr (MINIMUMS) {
            fence_operand(units.minimums);
            start_minimums(units.minimums, 0, minimums);
        }
        wgmma_wait<0>();
        fence_operand(acc);
        release_smem_tile(in_use);
#pragma unroll
        for (int first = 0; first < ACC; first += MINIMUM_ACC) {
            if constexpr (MINIMUMS) {
                wgmma_wait<0>();
                fence_operand(minimums);
            }
            float values[MINIMUM_ACC];
#pragma unroll
            for (int i = 0; i < MINIMUM_ACC; i++) {
                values[i] = units.value(i, acc[first + i], minimums[i]);
            }
            if (MINIMUMS && first + MINIMUM_ACC < ACC) {
                fence_operand(values);
                start_minimums(units.minimums, first + MINIMUM_ACC, minimums);
            }
#pragma unroll
            for (int i = 0; i < MINIMUM_ACC; i++) {
                const float2 scales = scales_of(first + i);
                slice[first + i] = fmaf(values[i], fabsf(i % 2 ? scales.y : scales.x), slice[first + i]);
            }
        }
        stages.advance();
        headers.release();
    }

    /* Runs to the end of a K slice. */
    template <int TYPE> METHOD void mainloop(tile_job &work, const warp_tile &rows, float (&slice)[ACC]) {
        /* Without opaque, the compiler would compute every type's addresses once, and keep them all in registers. */
        const int lane = opaque(lane_index());
        int starts[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            starts[half] = (stage_row(rows.gated, warp, half) + lane / 4) * K_BLOCK_PITCH<TYPE> +
                           low_bits(rows.weights_of(work.expert_tile.expert, half, lane / 4),
                                    k_block_format<TYPE>::IS_ALIGNED ? 0 : 15);
        }
        float acc[ACC] = {};
#pragma unroll 1
        do {
            add_k_block<TYPE>({source_of<TYPE>(starts[0], work.k_block, lane % 4),
                               source_of<TYPE>(starts[1], work.k_block, lane % 4)},
                              acc, slice);
        } while (!work.advance());
    }

    template <int TYPE_GROUP> METHOD void run(const ls_matmul_args &args, const kernel_context &ctx) {
        if (warp / 4 == 1) {
            pass_turn();
        }
        float4 earlier[ACC / 4];
        for_each_job(args, ctx, layout, [&](tile_job work) {
            const warp_tile rows(args, layout.tiles, work.row_tile, ROWS, warp);
            k_slice_sink<ACC> sink{work.acc_in_scratch(args, ctx, layout), earlier + (args.k >> 31)};
            float slice[ACC] = {};
#pragma unroll 1
            do {
                with_weight_type<TYPE_GROUP>(rows.part->type,
                                             [&](auto tag) { mainloop<tag.value>(work, rows, slice); });
                sink.take(args, slice, ACC, work.is_done());
            } while (!work.is_done());
            if (args.split_k == 1) {
                rows.gated ? store_tile<true>(args, ctx, rows, work.expert_tile, slice)
                           : store_tile<false>(args, ctx, rows, work.expert_tile, slice);
            }
        });
        if (warp / 4 == 0) {
            wait_turn();
        }
    }
};

#endif
