/* Launches the planned tile of online-softmax attention, and merges its splits.
 * Split   in the merge, a block takes 128 values of a row, and its warps share the splits.
 * Bound   by latency, so a warp has several splits in flight. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/online_block.cuh"

constexpr int MOST_WARPS = 16;
constexpr int BATCH = 5; /* splits in flight, for each warp */
constexpr int BLOCK_VALUES = 4 * WARP;

/* Four numerators of a row and its denominator, all relative to one score. */
struct partial_sums {
    float4 numerators;
    float reference, denominator;

    METHOD void add(const partial_sums &other) {
        const float joint = fmaxf(reference, other.reference);
        const float mine = fast_exp2(reference - joint);
        const float theirs = fast_exp2(other.reference - joint);
        const auto sum = [&](float a, float b) { return fmaf(a, mine, b * theirs); };
        numerators = {sum(numerators.x, other.numerators.x), sum(numerators.y, other.numerators.y),
                      sum(numerators.z, other.numerators.z), sum(numerators.w, other.numerators.w)};
        denominator = sum(denominator, other.denominator);
        reference = joint;
    }
};

static __global__ void __launch_bounds__(MOST_WARPS *WARP)
    online_merge_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args, unsigned row_blocks) {
    __shared__ partial_sums of_warps[MOST_WARPS][WARP];
    pdl_trigger();
    const int warp = warp_index();
    const int warps = static_cast<int>(blockDim.x / WARP);
    const int size = static_cast<int>(args.v.ne[0]);
    const int row = static_cast<int>(blockIdx.x / row_blocks);
    const int value = static_cast<int>(blockIdx.x % row_blocks) * BLOCK_VALUES + lane_index() * 4;
    const int pitch = ls_online_split_floats(&args);
    const float *splits = reinterpret_cast<const float *>(ctx.scratch) + row * args.splits * pitch;
    pdl_wait(ctx);
    partial_sums sums = {{}, NO_REFERENCE, 0};
#pragma unroll 1
    for (int first = warp; first < args.splits; first += BATCH * warps) {
        partial_sums batch[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int split = first + i * warps;
            uint4 bits = {};
            load_if(split < args.splits && value < size, splits + split * pitch + value, bits);
            batch[i] = {{ls_from_bits(bits.x), ls_from_bits(bits.y), ls_from_bits(bits.z), ls_from_bits(bits.w)},
                        load_if(split < args.splits, splits + split * pitch + size, NO_REFERENCE),
                        load_if(split < args.splits, splits + split * pitch + size + 1, 0.0F)};
        }
#pragma unroll
        for (const partial_sums &of_split : batch) {
            sums.add(of_split);
        }
    }
    of_warps[warp][lane_index()] = sums;
    __syncthreads();
    if (warp > 0 || value >= size) {
        return;
    }
#pragma unroll 1
    for (int other = 1; other < warps; other++) {
        sums.add(of_warps[other][lane_index()]);
    }
    const float scale = online_result_scale(args, row, sums.reference, sums.denominator);
    *reinterpret_cast<float4 *>(args.dst + row * size + value) = {sums.numerators.x * scale, sums.numerators.y * scale,
                                                                  sums.numerators.z * scale, sums.numerators.w * scale};
}

static int launch_tiles(const ls_attention_args &args, const ls_launch_config *how) {
    const ls_online_tile &tile = args.online;
#define LAUNCH_IF_PLANNED(k_size, v_size, tile_keys, rows, tile_warps, blocks, wgmma)                                  \
    if (args.k.ne[0] == k_size && tile.keys == tile_keys && tile.warp_rows == rows && tile.warps == tile_warps &&      \
        tile.uses_wgmma == wgmma) {                                                                                    \
        return launch_online_tiles<k_size, v_size, tile_keys, rows, tile_warps, blocks, wgmma>(args, how);             \
    }
#define LAUNCH_MMA(...) LAUNCH_IF_PLANNED(__VA_ARGS__, false)
#define LAUNCH_WGMMA(...) LAUNCH_IF_PLANNED(__VA_ARGS__, true)
    LS_ONLINE_TILES(LAUNCH_MMA)
#ifdef LS_WITH_HOPPER
    LS_WGMMA_ONLINE_TILES(LAUNCH_WGMMA)
#endif
    return cudaErrorInvalidValue;
}

int launch_online_attention(const ls_attention_args &args, const ls_launch_config *how) {
    const int code = launch_tiles(args, how);
    if (code || args.splits == 1) {
        return code;
    }
    const ls_launch_config next = config_for_next_kernel(how);
    const int64_t row_blocks = ls_ceil_div(args.v.ne[0], BLOCK_VALUES);
    const int warps = static_cast<int>(ls_min(ls_ceil_div(args.splits, BATCH), MOST_WARPS));
    return launch<online_merge_kernel>(&next, {ls_rows(&args.q) * row_blocks, warps * WARP}, args,
                                       static_cast<unsigned>(row_blocks));
}
