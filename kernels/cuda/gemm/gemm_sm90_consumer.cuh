/* The consumer warps of the sm_90 GEMM. Each dequantizes a warp tile of weights, and four of them make a wgmma. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_CONSUMER_CUH
#define LS_CUDA_GEMM_GEMM_SM90_CONSUMER_CUH

#include "kernels/cuda/gemm/gemm_sm90_shared.cuh"
#include "kernels/cuda/gemm/uneven.cuh"

#include <type_traits>

template <int TOKENS> struct consumer {
    static constexpr int ACC = TOKENS / 2;
    static constexpr int MINIMUM_ACC = 16; /* the sums over the minimums are taken for 32 tokens at a time */

    const job_layout &layout;
    const ls_tile_memory &memory;
    pipeline_state<MOST_SMEM_TILES> smem_tiles;
    pipeline_state<MOST_STAGES> stages;
    header_pipeline<TOKENS> headers;
    uint32_t first_smem_tile; /* the low word of its descriptor */
    const char *first_stage, *codebook;
    float4 *shared_total;
    int warp;

    /* `start` is the offset of the lane's row in a stage, plus the misalignment of that row's first K block. */
    template <int TYPE> METHOD fragment_source source_of(int start, int k_block, int fragment) const {
        using format = k_block_format<TYPE>;
        const int row_at = format::IS_ALIGNED ? start : (start & -VEC16) | ((start + k_block * format::BYTES) & 15);
        return fragment_source{first_stage + stages.stage * memory.stage_bytes + row_at, fragment, codebook};
    }

    /* Arrives at the empty barrier in every block of the cluster, since each produces a part of the smem tile. */
    METHOD void release_smem_tile(uint32_t barrier, bool releases) const {
        mbarrier_arrive_in_cluster(barrier, lane_index() & (layout.cluster - 1),
                                   releases && lane_index() < layout.cluster);
    }

    using operands = uint32_t[2][QUARTER_MMAS][4];

    template <limb_pass PASS, typename Dequantizer>
    METHOD void begin_k_block(Dequantizer (&halves)[2], operands &a) const {
        fetch_quarter(halves, 0);
        dequantize_quarter<PASS == LOW_WEIGHTS>(halves, 0, a[0]);
    }

    /* Starts the wgmmas of one limb of a K block that has been begun. A quarter is dequantized while the one before it is
     * in the tensor cores. Returns the empty barriers of the last two smem tiles, which are still in use. */
    template <limb_pass PASS, typename Dequantizer, typename Hook>
    METHOD uint2 start_wgmmas(Dequantizer (&halves)[2], operands &a, pipeline_state<MOST_SMEM_TILES> &tiles,
                              float (&acc)[ACC], bool keep, bool has_landed, Hook before_last) {
        uint2 in_use = {};
        fence_operand(acc);
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            fence_operand(a[quarter % 2]);
            if (quarter + 1 < QUARTERS) {
                fetch_quarter(halves, quarter + 1);
            }
            if (!has_landed) {
                tiles.wait_full();
            }
            const uint32_t smem_tile = first_smem_tile + tiles.stage * (TOKENS * SMEM_TILE_ROW / VEC16);
            in_use = {in_use.y, tiles.empty()};
            tiles.advance();
            wgmma_fence();
#pragma unroll
            for (int s = 0; s < QUARTER_MMAS; s++) {
                wgmma(acc, a[quarter % 2][s], smem_tile_descriptor_from(smem_tile + s * 2), quarter || s || keep);
            }
            wgmma_commit();
            if (quarter + 1 < QUARTERS) {
                has_landed = tiles.is_full();
                if (quarter == QUARTERS - 2) {
                    before_last();
                }
                if (quarter > 0) {
                    wgmma_wait<1>();
                    release_smem_tile(in_use.x, PASS != LOW_WEIGHTS);
                }
                dequantize_quarter<PASS == LOW_WEIGHTS>(halves, quarter + 1, a[(quarter + 1) % 2]);
            }
        }
        return in_use;
    }

    template <limb_pass PASS, int TYPE>
    METHOD void add_low_limbs(const fragment_source (&rows)[2], pipeline_state<MOST_SMEM_TILES> &tiles,
                              float (&acc)[ACC]) {
        dequantizer<TYPE> halves[2] = {rows[0], rows[1]};
        operands a;
        begin_k_block<PASS>(halves, a);
        const uint2 in_use = start_wgmmas<PASS>(halves, a, tiles, acc, PASS == LOW_WEIGHTS, false, [] {});
        wgmma_wait<0>();
        fence_operand(acc);
        release_smem_tile(in_use.x, PASS != LOW_WEIGHTS);
        release_smem_tile(in_use.y, PASS != LOW_WEIGHTS);
    }

    /* Leaves in the accumulators what the low limbs carry into them. The low limbs of float weights meet the same smem
     * tiles as the high ones, so those stay. */
    template <int TYPE> METHOD void find_carries(const fragment_source (&rows)[2], float (&acc)[ACC]) {
        float low[ACC] = {};
        add_low_limbs<LOW_ACTIVATIONS, TYPE>(rows, smem_tiles, low);
        if constexpr (ls_rule_of(TYPE) == LS_FLOAT_RULE) {
            pipeline_state<MOST_SMEM_TILES> ahead = smem_tiles;
            add_low_limbs<LOW_WEIGHTS, TYPE>(rows, ahead, low);
        }
#pragma unroll
        for (int i = 0; i < ACC; i += 4) {
            const float2 scales = scales_of(headers.scales(), i);
#pragma unroll
            for (int n = i; n < i + 4; n++) {
                acc[n] = carry_of(low[n], n % 2 ? scales.y : scales.x);
            }
        }
    }

    static METHOD void start_minimums(const uint32_t (&minimums)[4], uint32_t sums, float (&acc)[MINIMUM_ACC]) {
        fence_operand(acc);
        wgmma_fence();
        wgmma(acc, minimums, strip_descriptor(sums, TOKENS * VEC16), false);
        wgmma_commit();
    }

    /* Scales a K block whose wgmmas have ended, and adds it to its K slice. `minimums` has the sums over the minimums for
     * the first tokens. */
    template <bool MINIMUMS>
    static METHOD void add_k_block(const k_block_units<MINIMUMS> &units, const header_pipeline<TOKENS> &header,
                                   bool is_unscaled, float (&minimums)[MINIMUM_ACC], const float (&acc)[ACC],
                                   float (&slice)[ACC]) {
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
                start_minimums(units.minimums, header.sums(0) + 2 * (first + MINIMUM_ACC) * VEC16, minimums);
            }
#pragma unroll
            for (int i = 0; i < MINIMUM_ACC; i += 4) {
                const float2 scales = is_unscaled ? float2{1.0F, 1.0F} : scales_of(header.scales(), first + i);
#pragma unroll
                for (int n = i; n < i + 4; n++) {
                    slice[first + n] = fmaf(values[n], fabsf(n % 2 ? scales.y : scales.x), slice[first + n]);
                }
            }
        }
    }

    /* The next K block is begun while the last wgmmas of this one run, if there are registers for it. No wgmma is in
     * flight from one K block to the next, because ptxas would then reserve its operands' registers for the whole
     * kernel, for each type. */
    template <int TYPE, typename Sink>
    METHOD void mainloop(const ls_matmul_args &args, const kernel_context &ctx, tile_job work, const warp_tile &rows,
                         Sink sink, float (&slice)[ACC]) {
        constexpr bool MINIMUMS = ls_has_minimums(TYPE);
        constexpr bool HOLDS = ls_is_wide_float(TYPE);
        constexpr bool BEGINS_EARLY = !ls_is_wide_float(TYPE) && TOKENS > 32;
        const bool is_unscaled = TOKENS <= LS_MOST_SLICE_SPLIT_TOKENS && ls_splits_k_slices(&args);
        /* Without opaque, the compiler would compute every type's addresses once, and keep them all in registers. */
        const int lane = opaque(lane_index());
        int starts[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            starts[half] = (stage_row(rows.gated, ROWS, warp, half) + lane / 4) * K_BLOCK_PITCH<TYPE> +
                           low_bits(rows.weights_of(work.expert_tile.expert, half, lane / 4),
                                    k_block_format<TYPE>::IS_ALIGNED ? 0 : 15);
        }
        const auto row = [&](int half) INLINED { return source_of<TYPE>(starts[half], work.k_block, lane % 4); };
        float acc[ACC] = {};
        operands a;
        std::conditional_t<HOLDS, holding_dequantizer<TYPE>, dequantizer<TYPE>> halves[2] = {row(0), row(1)};
        const auto begin = [&]() INLINED {
            halves[0] = row(0);
            halves[1] = row(1);
            begin_k_block<HIGH_LIMBS>(halves, a);
        };
        stages.wait_full();
        bool refines = headers.wait_and_vote();
        bool has_landed = false;
        if constexpr (BEGINS_EARLY) {
            begin();
        }
#pragma unroll 1
        do {
            if (__builtin_expect(refines, 0)) {
                find_carries<TYPE>({row(0), row(1)}, acc);
                has_landed = false;
                if constexpr (BEGINS_EARLY) {
                    begin();
                }
            }
            if constexpr (!BEGINS_EARLY) {
                begin();
                fence_operand(a[0]);
                mbarrier_arrive_if(HOLDS, stages.empty());
            }
            const header_pipeline<TOKENS> header = headers;
            const uint32_t stage_in_use = stages.empty();
            const bool ends_k_slice = work.advance();
            const bool follows = !work.is_done();
            /* After the last K block it begins the same stage again, and the result is not used. */
            stages.advance_if(follows);
            headers.advance_if(follows);
            bool is_staged = false;
            bool has_header = false;
            const uint2 in_use =
                start_wgmmas<HIGH_LIMBS>(halves, a, smem_tiles, acc, refines, has_landed, [&]() INLINED {
                    is_staged = stages.is_full();
                    has_header = headers.is_full();
                });
            k_block_units<MINIMUMS> units(halves);
            const uneven_rows<TYPE> uneven(halves);
            mbarrier_arrive_if(!HOLDS && follows, stage_in_use);
            if (__builtin_expect(!has_header || (BEGINS_EARLY && !is_staged), 0)) {
                headers.wait_full();
                if constexpr (BEGINS_EARLY) {
                    stages.wait_full();
                }
            }
            const int4 next_scales = headers.some_scales();
            wgmma_wait<1>();
            release_smem_tile(in_use.x, true);
            float minimums[MINIMUM_ACC] = {};
            if constexpr (MINIMUMS) {
                fence_operand(units.minimums);
                start_minimums(units.minimums, header.sums(0), minimums);
            }
            if constexpr (BEGINS_EARLY) {
                begin();
                fence_operand(a[0]);
            }
            refines = is_any_refined(next_scales);
            wgmma_wait<0>();
            fence_operand(acc);
            release_smem_tile(in_use.y, true);
            has_landed = smem_tiles.is_full();
            add_k_block(units, header, is_unscaled, minimums, acc, slice);
            mbarrier_arrive_if(true, header.empty());
            uneven.template add_to<ACC>(
                args, ctx, {work.k_block - 1, work.expert_tile.first, work.expert_tile.count, !is_unscaled},
                [&](int half) INLINED {
                    return rows.weights_of(work.expert_tile.expert, half, lane_index() / ROW_LANES) +
                           (work.k_block - 1) * k_block_format<TYPE>::BYTES;
                },
                slice);
            if (__builtin_expect(ends_k_slice, 0) || is_unscaled) {
                sink.take(args, slice, CONSUMERS, !follows);
            }
            if (!BEGINS_EARLY && follows && !is_staged) {
                stages.wait_full();
            }
        } while (!work.is_done());
        mbarrier_arrive_if(!HOLDS, stages.empty());
        stages.advance();
        headers.advance();
    }

    template <int TYPE_GROUP> METHOD void run(const ls_matmul_args &args, const kernel_context &ctx) {
        constexpr bool IS_SHARED = ls_total_is_shared(TOKENS, ls_is_wide_group(TYPE_GROUP));
        float4 own[ACC / 4];
        float4 *total = IS_SHARED ? shared_total + threadIdx.x : in_local_memory(args, own);
        for_each_job(args, ctx, layout, [&](const tile_job &work) INLINED {
            const warp_tile rows(args, layout.tiles, work.row_tile, ROWS, warp);
            const k_slice_sink<IS_SHARED ? CONSUMERS : 1> sink{
                work.term_in_scratch(args, ctx, layout, work.k_block) + threadIdx.x, total};
            float slice[ACC] = {};
            with_weight_type<TYPE_GROUP>(
                rows.part->type, [&](auto tag) INLINED { mainloop<tag.value>(args, ctx, work, rows, sink, slice); });
            if (args.split_k == 1) {
                rows.gated ? store_tile<true>(args, ctx, rows, work.expert_tile, slice)
                           : store_tile<false>(args, ctx, rows, work.expert_tile, slice);
            }
        });
    }
};

#endif
