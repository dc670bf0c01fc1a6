/* Brings the slabs of prefill attention to shared memory, in the order of their use: for each turn the parts of the
 * keys, or their products, and then the block's slice of the values, if it has one.
 *
 * With wgmma a producer warp does that. Elsewhere a further warp would take as many registers as the others, and there
 * are none left. So whenever the second warpgroup takes a slab, it starts to load a later one. It runs behind the first, and
 * so does not have to wait for it. */
#ifndef LS_CUDA_ATTENTION_PREFILL_LOADER_CUH
#define LS_CUDA_ATTENTION_PREFILL_LOADER_CUH

#include "kernels/cuda/attention/prefill_shared.cuh"

/* A slab in a stage of shared memory. */
struct slab {
    uint32_t strips, words;
    uint32_t full, empty, phase;

    METHOD bool has_landed() const {
        return mbarrier_test(full, phase);
    }

    METHOD void wait() const {
        mbarrier_wait(full, phase);
    }

    METHOD void release() const {
        mbarrier_arrive_if(true, empty);
    }
};

/* PARTS is the number of slabs before that of the values. */
template <int WIDTH, prefill_work WORK_, int PARTS_, bool HAS_PRODUCER> struct prefill_loader {
    static constexpr prefill_work WORK = WORK_;
    static constexpr int PARTS = PARTS_, SLAB = ls_slab_bytes(WIDTH);
    using state = pipeline_state<LS_MOST_PREFILL_STAGES>;

    const prefill_block &block;
    int warp = warp_index();
    state filling{block.shared.slabs, block.args.stages};
    state reading{block.shared.slabs, block.args.stages};
    int turn = 0, part = 0; /* of the next slab to load */

    METHOD bool ends_turn() const {
        return part == (WORK == QK_ALONE ? block.layout.parts - 1 : PARTS);
    }

    METHOD bool uses_tma() const {
        return HAS_PRODUCER || (HAS_TMA && ls_table_loader(block.args.table) == LS_TMA);
    }

    /* A barrier must follow. */
    METHOD void init() const {
#pragma unroll 1
        for (int stage = warp; stage < block.args.stages; stage += WARPS) {
            block.shared.slabs.init_stage(stage, uses_tma() ? 1 : WARPGROUP, THREADS);
        }
        fence_async_proxy();
    }

    METHOD uint32_t address_of(int stage) const {
        return block.queries + block.layout.query_bytes + stage * SLAB;
    }

    METHOD const char *source() const {
        const int tile = block.tile_of(block.shared.tiles[turn]);
        if (WORK == AFTER_QK && !ends_turn()) {
            return block.products + tile * SLAB;
        }
        const int number = WORK != QK_ALONE && ends_turn() ? block.layout.parts + block.slice : part;
        return block.packed + (tile * block.layout.tile_bytes + number * SLAB);
    }

    METHOD void copy_by_tma() const {
        if constexpr (HAS_TMA) {
            if (HAS_PRODUCER || warp % 4 == filling.stage % 4) {
                const char *from = source();
                filling.wait_empty();
                if (elect_one()) {
                    mbarrier_expect_tx(filling.full(), SLAB);
                    tma_load(address_of(filling.stage), from, SLAB, filling.full());
                }
                __syncwarp();
            }
        }
    }

    METHOD void copy_by_threads() const {
        const int mine = (opaque(static_cast<int>(threadIdx.x)) & (WARPGROUP - 1)) * VEC16;
        const char *from = source() + mine;
        asm volatile("" : "+l"(from)); /* or each copy would have an addition of 64 bits */
        filling.wait_empty();
#pragma unroll
        for (int at = 0; at < SLAB; at += WARPGROUP * VEC16) {
            cp_async_if(at + WARPGROUP * VEC16 <= SLAB || at + mine < SLAB, address_of(filling.stage) + mine + at,
                        from + at);
        }
        cp_async_mbarrier_arrive(filling.full());
    }

    METHOD void load_next() {
        if (turn < block.turns && block.warpgroup > 0) {
            uses_tma() ? copy_by_tma() : copy_by_threads();
        }
        filling.advance();
        turn += ends_turn();
        part = ends_turn() ? 0 : part + 1;
    }

    /* The first warp after the consumers does it all. */
    METHOD void produce() {
#pragma unroll 1
        while (warp == WARPS && turn < block.turns) {
            load_next();
        }
    }

    /* Two thirds of the stages are loaded ahead. The rest are for slabs that are in use, and let the warps drift
     * apart. */
    METHOD void start() {
#pragma unroll 1
        for (int stage = 0; !HAS_PRODUCER && 3 * (stage + 1) < 2 * block.args.stages; stage++) {
            load_next();
        }
    }

    /* The slab may be read only after wait(), or once has_landed() has said so. */
    METHOD slab claim() {
        if constexpr (!HAS_PRODUCER) {
            load_next();
        }
        const slab claimed = {address_of(reading.stage), address_of(reading.stage) + SLAB - KEY_WORDS, reading.full(),
                              reading.empty(), reading.phase};
        reading.advance();
        return claimed;
    }

    METHOD slab take() {
        const slab taken = claim();
        taken.wait();
        return taken;
    }
};

#endif
