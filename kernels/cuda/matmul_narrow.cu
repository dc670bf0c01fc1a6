/* matmul for up to 16 tokens, with mma.sync.
 * Split   one block per slab and one warp per piece. The pieces meet in shared memory.
 * Bound   by memory. Blocks take their places while the kernels before them still run, and fill their rings
 * with weights then, so the memory bus stays busy through the small kernels between two products. */
#include "kernels/cuda/slab.cuh"

constexpr int THREADS = LS_PIECES * WARP;
constexpr int RING_ROOM = 9 << 10; /* three blocks fit a processor */
constexpr int STEP_PAIRS = LS_CHUNK / LS_STEP / 2;
static_assert(LS_NARROW_ROWS == SLAB_ROWS, "a tile is one slab");

template <int TYPE, int GROUPS>
DEVICE void sum_piece(const ls_matmul_args &args, const ticket &job, slab_stream<TYPE> stream,
                      float (&sums)[GROUPS][4]) {
    if (!args.settled) {
        await_earlier_kernels(job);
    }
    stream.start();
    if (args.settled) {
        await_earlier_kernels(job);
    }
    const int pair_stride = args.tokens * 4;
    const uint4 *activations =
        reinterpret_cast<const uint4 *>(job.scratch) + stream.chunk * STEP_PAIRS * pair_stride + lane_index();
#pragma unroll 1
    for (; stream.chunk < stream.end; activations += STEP_PAIRS * pair_stride) {
        uint4 b[STEP_PAIRS][GROUPS];
#pragma unroll
        for (int j = 0; j < STEP_PAIRS; j++) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                /* A lane without a token repeats one, which costs no more traffic and no branch. */
                const int lane = min(group * WARP + lane_index(), pair_stride - 4 + lane_index() % 4);
                b[j][group] = activations[j * pair_stride + lane - lane_index()];
            }
        }
        stream.await_chunk();
        decoder<TYPE> halves[2] = {stream.decoder_of(0), stream.decoder_of(1)};
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            uint32_t a[QUARTER_STEPS][4];
            decode_quarter(halves, quarter, a);
#pragma unroll
            for (int s = 0; s < QUARTER_STEPS; s++) {
#pragma unroll
                for (int group = 0; group < GROUPS; group++) {
                    const uint4 &pair = b[quarter * 2 + s / 2][group];
                    mma<TYPE == LS_BF16>(sums[group], a[s], s % 2 ? pair.z : pair.x, s % 2 ? pair.w : pair.y);
                }
            }
        }
        stream.advance();
    }
}

template <int TOKENS>
static __global__ void __launch_bounds__(THREADS, TOKENS == 8 ? 3 : 2)
    narrow_kernel(ticket job, const __grid_constant__ ls_matmul_args args, int ring_bytes, int piece_chunks) {
    constexpr int GROUPS = TOKENS / 8;
    extern __shared__ __align__(16) char rings[];
    admit_next_kernel();
    const int warp = warp_index();
    const slab rows(args, static_cast<int>(blockIdx.x), SLAB_ROWS, 0);
    char *ring = rings + warp * ring_bytes;
    const int first = warp * piece_chunks;
    const int end = min(first + piece_chunks, ls_matmul_chunks(args.k));
    float sums[GROUPS][4] = {};
    with_weight_type(rows.part->type, [&](auto tag) {
        sum_piece(args, job, slab_stream<tag.value>(rows, ring, ring_bytes, first, end), sums);
    });
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        reinterpret_cast<float4 *>(ring)[group * WARP + lane_index()] = {sums[group][0], sums[group][1],
                                                                         sums[group][2], sums[group][3]};
    }
    if (warp >= GROUPS) {
        asm volatile("bar.arrive 1, %0;" ::"n"(THREADS) : "memory");
        return;
    }
    const slab_results<4> results(args, job, rows, warp * 8);
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
    float total[4];
    add_pieces(total, reinterpret_cast<const float4 *>(rings) + threadIdx.x, ring_bytes / 16, LS_PIECES);
    results.store(total);
}

int launch_narrow_matmul(const ls_matmul_args &args, const ls_launch *how) {
    const int piece_chunks = ls_matmul_piece_chunks(args.k);
    const int ring_bytes = ring_bytes_for(args, RING_ROOM, piece_chunks, 1);
    const grid_shape shape = {ls_matmul_all_row_tiles(&args, SLAB_ROWS), THREADS, LS_PIECES * ring_bytes};
#define LAUNCH(tokens)                                                                                       \
    case LS_MATMUL_TILE_##tokens:                                                                            \
        return launch<narrow_kernel<tokens>>(how, shape, args, ring_bytes, piece_chunks);
    switch (args.tile) {
        LS_NARROW_TILES(LAUNCH)
    default: return cudaErrorInvalidValue;
    }
}
