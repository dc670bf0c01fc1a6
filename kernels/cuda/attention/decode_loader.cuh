/* How decode attention fills its stages with keys and values. Every card copies with cp.async, but for Turing, whose
 * copies go through registers. */
#ifndef LS_CUDA_ATTENTION_DECODE_LOADER_CUH
#define LS_CUDA_ATTENTION_DECODE_LOADER_CUH

#include "kernels/cuda/attention/decode_shared.cuh"
#include "kernels/cuda/attention/usual_cache.cuh"

/* Reads any cache, like usual_reader. One warpgroup takes the keys, and the other the values. */
template <int KEYS> struct any_reader : cache_reader<KEYS> {
    static constexpr int K_SIZE = 0, V_SIZE = 0; /* only the arguments tell them */
    int offset;                                  /* of this warpgroup's cells in a stage */

    METHOD void copy(int tile, uint32_t stage) const {
        cache_reader<KEYS>::copy(tile, stage + offset);
    }
};

/* Calls visit(reader) with the reader that suits the caches. */
template <int VALUES, int ROWS, int KEYS, typename Visitor>
DEVICE void with_reader(const kernel_context &ctx, const decode_block<ROWS, KEYS> &block, ls_query_tile tile,
                        Visitor visit) {
    [[maybe_unused]] const int usual = block.layout.usual;
    if constexpr (KEYS >= 32) {
        if (__builtin_expect(usual == LS_USUAL_F16, 1)) {
            return visit(usual_reader<KEYS, LS_F16, VALUES, VALUES>(block.args, tile));
        }
        if (usual == LS_USUAL_Q8_0) {
            return visit(usual_reader<KEYS, LS_Q8_0, VALUES, VALUES>(block.args, tile));
        }
    }
    if constexpr (VALUES == 128) {
        if (usual == LS_USUAL_SHORT) {
            return visit(usual_reader<KEYS, LS_F16, 64, 64>(block.args, tile));
        }
    }
    if constexpr (VALUES == 512 && KEYS >= 32) {
        if (usual == LS_USUAL_LATENT) {
            return visit(usual_reader<KEYS, LS_F16, 576, 512>(block.args, tile));
        }
    }
    const bool of_values = warp_index() >= WARPS / 2;
    visit(any_reader<KEYS>{{ctx, block.args, of_values, tile}, of_values ? block.layout.key_bytes : 0});
}

constexpr int NO_TILE = -1;

/* A warp's copies, which run ahead of the turns by as many as there are stages. Each turn's are one cp.async group. */
template <int ROWS, int KEYS, typename Reader> struct decode_loader {
    const decode_block<ROWS, KEYS> &block;
    const Reader &reader;
    int turns;
    /* Where the copies alone cannot hide the latency of memory, the tile after them goes to L2. */
    int prefetched_turns = block.layout.prefetches || !reader.is_copied() || !HAS_CP_ASYNC ? turns : 0;

    METHOD int tile_of(int turn, int end) const {
        return turn < end ? block.tile_at(block.shared.listed[turn] >> 1) : NO_TILE;
    }

    /* What to copy and to prefetch once a turn has freed its stage. */
    METHOD int2 tiles_after(int turn) const {
        return {tile_of(turn + block.args.stages, turns), tile_of(turn + block.args.stages + 1, prefetched_turns)};
    }

    METHOD void fill(char *stage, int2 tiles) const {
        if (tiles.x != NO_TILE) {
            reader.copy(tiles.x, shared_address(stage));
        }
        cp_async_commit();
        if (tiles.y != NO_TILE) {
            reader.prefetch(tiles.y);
        }
    }

    /* The block's first tile is usually visible, so it has been copied before the mask was scanned. */
    METHOD void start() const {
        const bool has_guessed = tile_of(0, turns) == block.split;
        if (!has_guessed) {
            cp_async_wait_all();
            __syncwarp();
        }
#pragma unroll 1
        for (int stage = 0; stage < block.args.stages; stage++) {
            const int2 tiles = tiles_after(stage - block.args.stages);
            fill(block.keys_in(stage), {stage == 0 && has_guessed ? NO_TILE : tiles.x, tiles.y});
        }
    }

    METHOD void wait() const {
        static_assert(LS_MOST_DECODE_STAGES == 3, "the instruction takes a constant");
        if (block.args.stages == 1) {
            cp_async_wait<0>();
        } else if (block.args.stages == 2) {
            cp_async_wait<1>();
        }
        cp_async_wait<2>();
    }
};

#endif
