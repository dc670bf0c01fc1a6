/* binary, unary and copy. Small tensors go item by item, since that code is the quickest to start.
 * Split   for a large tensor, a thread takes two runs of four neighbouring elements.
 * Bound   by memory. */
#include "kernels/cuda/common/widen.cuh"
#include "kernels/cuda/misc/items.cuh"
#include "kernels/cuda/misc/transpose.cuh"

ITEM_KERNEL(binary)
ITEM_KERNEL(unary)
ITEM_KERNEL(copy)

constexpr int THREADS = 256;
constexpr int RUN = 4;
constexpr int DEPTH = 2;
constexpr int64_t FEWEST_ELEMENTS = 1 << 16;

/* Divides numbers under 2^31 by a multiplication. */
struct divisor {
    uint32_t value, multiplier, shift;

    static divisor of(int64_t value) {
        uint32_t shift = 0;
        while (int64_t{1} << shift < value) {
            shift++;
        }
        const int64_t multiplier = (((int64_t{1} << shift) - value) << 32) / value + 1;
        return {static_cast<uint32_t>(value), static_cast<uint32_t>(multiplier), shift};
    }

    METHOD uint32_t peel(uint32_t &number) const {
        const uint32_t whole = number;
        number = (__umulhi(whole, multiplier) + whole) >> shift;
        return whole - number * value;
    }
};

/* A view whose elements are runs. With nb[0] = 0, a run repeats one element. */
struct run_view {
    char *data;
    divisor ne[3];
    uint32_t nb[4];
    int type;
    bool is_wide; /* an element has 4 bytes, not 2 */

    METHOD char *locate(uint32_t run) const {
        char *at = data;
#pragma unroll
        for (int d = 0; d < 3; d++) {
            at += uint64_t{ne[d].peel(run)} * nb[d];
        }
        return at + uint64_t{run} * nb[3];
    }

    METHOD uint4 load(uint32_t run) const {
        const char *at = locate(run);
        uint4 words = {};
        if (!nb[0]) {
            words.x = *reinterpret_cast<const uint32_t *>(at);
        } else if (is_wide) {
            words = *reinterpret_cast<const uint4 *>(at);
        } else {
            reinterpret_cast<uint2 &>(words) = *reinterpret_cast<const uint2 *>(at);
        }
        return words;
    }

    METHOD void store(uint32_t run, uint4 words) const {
        if (is_wide) {
            *reinterpret_cast<uint4 *>(locate(run)) = words;
        } else {
            *reinterpret_cast<uint2 *>(locate(run)) = {words.x, words.y};
        }
    }

    METHOD float4 widen(uint4 words) const {
        const float first = ls_from_bits(words.x);
        return nb[0] ? widen_run(type, words) : float4{first, first, first, first};
    }

    METHOD uint4 narrow(float4 x) const {
        const auto pair = [](uint32_t low, uint32_t high) { return low | high << 16; };
        if (is_wide) {
            return {ls_bits(ls_canonical(x.x)), ls_bits(ls_canonical(x.y)), ls_bits(ls_canonical(x.z)),
                    ls_bits(ls_canonical(x.w))};
        }
        if (type == LS_F16) {
            return {pair(ls_to_f16(x.x), ls_to_f16(x.y)), pair(ls_to_f16(x.z), ls_to_f16(x.w)), 0, 0};
        }
        return {pair(ls_to_bf16(x.x), ls_to_bf16(x.y)), pair(ls_to_bf16(x.z), ls_to_bf16(x.w)), 0, 0};
    }
};

struct run_job {
    run_view dst, a, b; /* b may be absent */
    uint32_t runs;
};

/* Drops the dimensions of size 1, and joins those that continue one another. */
static ls_view merged(const ls_view &view) {
    ls_view result = {view.data, {1, 1, 1, 1}, {}, view.type};
    int last = -1;
    for (int d = 0; d < 4; d++) {
        if (view.ne[d] > 1 && (last < 0 || view.nb[d] != result.nb[last] * result.ne[last])) {
            result.nb[++last] = view.nb[d];
        }
        result.ne[max(last, 0)] *= view.ne[d];
    }
    return result;
}

/* Returns false if the view is not made of aligned runs. */
static bool find_runs(const ls_view &given, bool may_repeat, run_view &runs) {
    const ls_view view = merged(given);
    const int type = static_cast<int>(view.type);
    const int64_t size = ls_block_bytes(type);
    const bool repeats = may_repeat && view.nb[0] == 0 && type == LS_F32;
    const int64_t strides = view.nb[1] | view.nb[2] | view.nb[3];
    if (!ls_is_float(type) || view.ne[0] % RUN || strides >> 32 ||
        !(repeats || (view.nb[0] == size && (reinterpret_cast<intptr_t>(view.data) | strides) % (RUN * size) == 0))) {
        return false;
    }
    runs = {view.data,
            {divisor::of(view.ne[0] / RUN), divisor::of(view.ne[1]), divisor::of(view.ne[2])},
            {},
            type,
            size == sizeof(float)};
    for (int d = 0; d < 4; d++) {
        runs.nb[d] = static_cast<uint32_t>(view.nb[d] * (d ? 1 : RUN));
    }
    return true;
}

/* `b`, if given, is repeated to the result's shape. */
static bool plan_runs(const ls_view &dst, const ls_view &a, const ls_view *b, run_job &job) {
    const int64_t elements = dst.ne[0] * ls_rows(&dst);
    if (elements < FEWEST_ELEMENTS || elements / RUN > INT32_MAX / 2) {
        return false;
    }
    job = {};
    job.runs = static_cast<uint32_t>(elements / RUN);
    if (b) {
        ls_view repeated = *b;
        for (int d = 0; d < 4; d++) {
            if (b->ne[d] != dst.ne[d] && b->ne[d] != 1) {
                return false;
            }
            repeated.ne[d] = dst.ne[d];
            repeated.nb[d] = b->ne[d] == 1 ? 0 : b->nb[d];
        }
        if (!find_runs(repeated, true, job.b)) {
            return false;
        }
    }
    return find_runs(dst, false, job.dst) && find_runs(a, false, job.a);
}

/* `map` takes a run of each operand, as stored, and gives the result's. An absent b is ones. */
template <typename Map>
static __global__ void __launch_bounds__(THREADS)
    runs_kernel(kernel_context ctx, const __grid_constant__ run_job job, const __grid_constant__ Map map) {
    pdl_trigger();
    const uint32_t first = blockIdx.x * THREADS * DEPTH + threadIdx.x;
    uint4 a[DEPTH];
    uint4 b[DEPTH];
    pdl_wait(ctx);
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        const uint32_t run = first + i * THREADS;
        a[i] = run < job.runs ? job.a.load(run) : uint4{};
        b[i] = run < job.runs && job.b.data ? job.b.load(run) : uint4{ls_bits(1.0F), 0, 0, 0};
    }
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        if (first + i * THREADS < job.runs) {
            job.dst.store(first + i * THREADS, map(job, a[i], b[i]));
        }
    }
}

template <typename Map> static int launch_runs(const run_job &job, const Map &map, const ls_launch_config *how) {
    return launch<runs_kernel<Map>>(how, {ls_ceil_div(job.runs, THREADS * DEPTH), THREADS}, job, map);
}

template <typename Function> DEVICE uint4 map_floats(const run_job &job, uint4 first, uint4 second, Function f) {
    const float4 a = job.a.widen(first);
    const float4 b = job.b.widen(second);
    return job.dst.narrow({f(a.x, b.x), f(a.y, b.y), f(a.z, b.z), f(a.w, b.w)});
}

template <int ACTIVATION> struct binary_map {
    int combine;
    float scale, bias;

    METHOD uint4 operator()(const run_job &job, uint4 first, uint4 second) const {
        const ls_binary_args args = {{}, {}, {}, ACTIVATION, combine, scale, bias};
        return map_floats(job, first, second, [&](float a, float b) { return ls_binary_value(&args, a, b); });
    }
};

template <int FUNCTION> struct unary_map {
    float constants[LS_FUNCTION_CONSTANTS];

    METHOD uint4 operator()(const run_job &job, uint4 first, uint4 second) const {
        return map_floats(job, first, second,
                          [&](float a, float b) { return ls_unary_value(FUNCTION, constants, a, b); });
    }
};

struct copy_map {
    METHOD uint4 operator()(const run_job &job, uint4 run, uint4) const {
        return job.a.type == job.dst.type ? run : job.dst.narrow(job.a.widen(run));
    }
};

int ls_cuda_binary(const ls_binary_args *args, const ls_launch_config *how) {
    run_job job;
    if (plan_runs(args->dst, args->a, ls_binary_reads_b(args) ? &args->b : nullptr, job)) {
#define LAUNCH_BINARY(name)                                                                                            \
    case LS_##name: return launch_runs(job, binary_map<LS_##name>{args->combine, args->scale, args->bias}, how);
        switch (args->activation) {
            LAUNCH_BINARY(IDENTITY) LAUNCH_BINARY(SILU) LAUNCH_BINARY(GELU) LAUNCH_BINARY(RELU) LAUNCH_BINARY(TANH)
        }
    }
    return launch_binary_items(args, how);
}

int ls_cuda_unary(const ls_unary_args *args, const ls_launch_config *how) {
    run_job job;
    if (plan_runs(args->dst, args->a, args->gated ? &args->b : nullptr, job)) {
        const float *c = args->constants;
#define LAUNCH_UNARY(name)                                                                                             \
    case LS_##name: return launch_runs(job, unary_map<LS_##name>{{c[0], c[1], c[2], c[3]}}, how);
        switch (args->function) { LS_COMMON_FUNCTIONS(LAUNCH_UNARY) }
    }
    return launch_unary_items(args, how);
}

int ls_cuda_copy(const ls_copy_args *args, const ls_launch_config *how) {
    if (args->mode == LS_COPY_IN_ORDER && ls_copy_items(args) >= FEWEST_ELEMENTS) {
        run_job job;
        if (plan_runs(args->dst, args->src, nullptr, job)) {
            return launch_runs(job, copy_map{}, how);
        }
        transposition tiles;
        if (plan_transposition(*args, tiles)) {
            return launch_transposition(tiles, how);
        }
    }
    return launch_copy_items(args, how);
}
