/* Brings the slabs of prefill attention to shared memory, in the order of their use: for each turn the parts of the
 * keys, and then the block's slice of the values. No warp can be spared as a producer, since the accumulators take all
 * registers. So whenever the warps take a slab, they start to load a later one. */
#ifndef LS_CUDA_ATTENTION_PREFILL_LOADER_CUH
#define LS_CUDA_ATTENTION_PREFILL_LOADER_CUH

#include "kernels/cuda/attention/prefill_shared.cuh"

/* A slab that a warp has taken. */
struct slab {
    uint32_t strips, words, empty;
};

template <int WIDTH, bool IN_PARTS, bool ALWAYS_TMA> struct prefill_loader {
    static constexpr int SLAB = ls_slab_bytes(WIDTH);
    using state = pipeline_state<LS_MOST_PREFILL_STAGES>;

    const prefill_block &block;
    int warp = warp_index();
    state filling{block.shared.slabs, block.args.stages};
    state reading{block.shared.slabs, block.args.stages};
    int turn = 0, part = 0; /* of the next slab to load */

    METHOD int parts() const {
        return IN_PARTS ? block.layout.parts : 1;
    }

    METHOD bool uses_tma() const {
        return ALWAYS_TMA || (HAS_TMA && ls_table_loader(block.args.table) == LS_TMA);
    }

    /* A barrier must follow. */
    METHOD void init() const {
#pragma unroll 1
        for (int stage = warp; stage < block.args.stages; stage += WARPS) {
            block.shared.slabs.init_stage(stage, uses_tma() ? 1 : THREADS, block.layout.variant & 2 ? WARPS : THREADS);
        }
        fence_async_proxy();
    }

    METHOD uint32_t address_of(int stage) const {
        return block.queries + block.layout.query_bytes + stage * SLAB;
    }

    METHOD const char *source() const {
        return block.packed + (block.tile_of(block.shared.tiles[turn]) * block.layout.tile_bytes +
                               (part + (part == parts() ? block.slice : 0)) * SLAB);
    }

    /* The last four warps issue the copies in turn, because their warpgroup runs behind. */
    METHOD void copy_by_tma() const {
        if constexpr (HAS_TMA) {
            if (warp == (filling.stage % 4 | 4)) {
                const char *from = source();
                filling.wait_empty();
                if (elect_one()) {
                    mbarrier_expect_tx(filling.full(), block.layout.variant & 4 && turn > 8 ? 16 : SLAB);
                    tma_load(address_of(filling.stage), from, block.layout.variant & 4 && turn > 8 ? 16 : SLAB,
                             filling.full());
                }
                __syncwarp();
            }
        }
    }

    METHOD void copy_by_threads() const {
        const int mine = static_cast<int>(threadIdx.x) * VEC16;
        const char *from = source() + mine;
        filling.wait_empty();
#pragma unroll
        for (int at = 0; at < SLAB; at += THREADS * VEC16) {
            cp_async_if(at + THREADS * VEC16 <= SLAB || at + mine < SLAB, address_of(filling.stage) + mine + at,
                        from + at);
        }
        cp_async_mbarrier_arrive(filling.full());
    }

    METHOD void load_next() {
        if (turn < block.turns) {
            uses_tma() ? copy_by_tma() : copy_by_threads();
        }
        filling.advance();
        turn += part == parts();
        part = part == parts() ? 0 : part + 1;
    }

    /* Two thirds of the stages are loaded ahead. The rest are for slabs that are in use, and let the warps drift
     * apart. */
    METHOD void start() {
#pragma unroll 1
        for (int stage = 0; 3 * (stage + 1) < 2 * block.args.stages; stage++) {
            load_next();
        }
    }

    METHOD slab take() {
        load_next();
        reading.wait_full();
        const slab taken = {address_of(reading.stage), address_of(reading.stage) + SLAB - KEY_WORDS, reading.empty()};
        reading.advance();
        return taken;
    }

    METHOD void release(slab taken) const {
        mbarrier_arrive_if(!(block.layout.variant & 2) || lane_index() == 0, taken.empty);
    }
};

#endif
