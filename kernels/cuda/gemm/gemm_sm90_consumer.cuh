/* The consumer warps of the sm_90 GEMM, as the policies of mainloop.cuh. Each dequantizes a warp tile of weights, and
 * four of them make a wgmma. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_CONSUMER_CUH
#define LS_CUDA_GEMM_GEMM_SM90_CONSUMER_CUH

#include "kernels/cuda/gemm/gemm_sm90_product.cuh"
#include "kernels/cuda/gemm/mainloop.cuh"

template <int TYPE_GROUP, int TOKENS> struct consumer {
    static constexpr int TILES = 1;
    static constexpr int ACC = TOKENS / 2;
    static constexpr bool TAKES_TURNS = ls_tile_blocks(LS_GEMM_SM90, TOKENS) == 1;
    static constexpr total_place TOTAL = ls_total_is_shared(TOKENS, ls_is_wide_group(TYPE_GROUP)) ? IN_SHARED_MEMORY
                                         : TOKENS == 64                                           ? IN_REGISTERS
                                                                                                  : IN_LOCAL_MEMORY;

    const ls_matmul_args &arguments;
    const kernel_context &context;
    const job_layout &layout;
    activation_pipeline<TOKENS> activations;
    pipeline_state<MOST_STAGES> stages;
    int index; /* of the warp */
    tile_job work = {};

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
        return activations.scales();
    }

    METHOD void end_k_block() {
        activations.next_header();
    }

    METHOD float4 *shared_total() const {
        return shared_pointer<float4>(activations.memory + arguments.memory.total_at) + index * ACC / 4 * WARP +
               fresh_lane_index();
    }

    METHOD const char *stage() const {
        return shared_pointer<const char>(activations.memory +
                                          arguments.memory.smem_tiles * gemm_loads::smem_tile_bytes(TOKENS) +
                                          stages.stage * arguments.memory.stage_bytes);
    }

    METHOD const char *codebook() const {
        return shared_pointer<const char>(activations.memory + arguments.memory.codebook_at);
    }

    METHOD int warpgroup() const {
        return index / STAGE_WARP_TILES;
    }

    /* The two warpgroups take turns at the tensor cores, with a named barrier for each. Left to themselves, they would
     * multiply at the same time, and then both leave the tensor cores idle. */
    METHOD void take_turn() const {
        if constexpr (TAKES_TURNS) {
            asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup()), "n"(CONSUMERS) : "memory");
        }
    }

    METHOD void pass_turn() const {
        if constexpr (TAKES_TURNS) {
            asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup()), "n"(CONSUMERS) : "memory");
        }
    }

    /* An arrival can overtake loads from the stage that are still queued, so it must follow the wgmmas that use them.
     * Every other stage is the other warpgroup's. */
    METHOD void release_stage() {
        mbarrier_arrive_if(true, stages.empty());
        stages.stage += 2;
        const bool wraps = stages.stage >= stages.stages;
        stages.stage -= wraps ? stages.stages : 0;
        stages.phase ^= wraps;
    }

    template <typename Visitor> METHOD void with_product(Visitor visit) {
        const warp_tile rows(arguments, layout.tiles, work.row_tile, ROWS, index);
        with_weight_type<TYPE_GROUP>(rows.part->type,
                                     [&](auto tag) INLINED { visit(wgmma_product<tag.value, consumer>(*this, rows)); });
    }

    /* The first warpgroup has the first turn, and takes back the last. */
    METHOD void run() {
        /* Else ptxas would read the barriers' address from a special register for each K block, which is slow. */
        stages.barriers = __shfl_sync(ALL_LANES, stages.barriers, 0);
        activations.barriers = stages.barriers + offsetof(gemm_sm90_shared, buffers);
        stages.stage = warpgroup();
        if (warpgroup() == 1) {
            pass_turn();
        }
        for_each_job(arguments, context, layout, [&](const tile_job &next) INLINED {
            work = next;
            mainloop<consumer, TOTAL>{*this}.run();
        });
        if (warpgroup() == 0) {
            take_turn();
        }
    }
};

#endif
