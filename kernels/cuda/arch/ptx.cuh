/* Wrappers of single PTX instructions that CUDA C++ has no name for. They take shared memory by its 32-bit address.
 * Each works on every architecture, with a fallback where the instruction is missing. */
#ifndef LS_CUDA_ARCH_PTX_CUH
#define LS_CUDA_ARCH_PTX_CUH

#include "kernels/numerics/scalar.h"

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define INLINED __attribute__((always_inline)) /* for a lambda */

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFU;

#if __CUDA_ARCH__ >= 900
constexpr bool HAS_TMA = true;
#else
constexpr bool HAS_TMA = false;
#endif

DEVICE int lane_index() {
    return static_cast<int>(threadIdx.x % WARP);
}

/* Tells the compiler that all lanes have the same value, which can then stay in a uniform register. */
DEVICE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

DEVICE int warp_index() {
    return uniform(static_cast<int>(threadIdx.x) / WARP);
}

/* Returns the value, but hides from the compiler where it came from. */
DEVICE int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

DEVICE uint64_t opaque_address(uint64_t address) {
    asm volatile("" : "+l"(address));
    return address;
}

/* Hides where a value came from, even from ptxas. That then neither keeps what follows from it in registers all along,
 * nor splits it into a register and a uniform one. A whole warp calls it. */
DEVICE uint32_t in_one_register(uint32_t value) {
    return __shfl_sync(ALL_LANES, value, lane_index());
}

/* The compiler cannot work out early what follows from this, and then hold it in registers all along. */
DEVICE int fresh_lane_index() {
    return opaque(static_cast<int>(threadIdx.x)) & (WARP - 1);
}

/* Keeps ptxas from moving instructions across this point. It is a loop that is never entered, so `zero` must be a zero
 * that the compiler cannot know. */
DEVICE void scheduling_barrier(uint32_t zero) {
    asm volatile(
        "{\n.reg .pred never;\nsetp.ne.u32 never, %0, 0;\nagain:\n@never nanosleep.u32 0;\n@never bra.uni again;\n}" ::
            "r"(zero)
        : "memory");
}

/* Predicated loads and stores. The compiler may turn an `if` into a branch, and a branch into cold code stalls. */
DEVICE float load_if(bool wanted, const float *from, float value) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n@wanted ld.global.f32 %0, [%1];\n}"
                 : "+f"(value)
                 : "l"(from), "r"(static_cast<uint32_t>(wanted)));
    return value;
}

DEVICE int32_t load_if(bool wanted, const int32_t *from, int32_t value) {
    return __float_as_int(load_if(wanted, reinterpret_cast<const float *>(from), __int_as_float(value)));
}

DEVICE uint16_t load_if(bool wanted, const uint16_t *from) {
    uint16_t value = 0;
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n@wanted ld.global.u16 %0, [%1];\n}"
                 : "+h"(value)
                 : "l"(from), "r"(static_cast<uint32_t>(wanted)));
    return value;
}

DEVICE void load_if(bool wanted, const void *from, uint4 &value) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %5, 0;\n@wanted ld.global.v4.u32 {%0, %1, %2, "
                 "%3}, [%4];\n}"
                 : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
                 : "l"(from), "r"(static_cast<uint32_t>(wanted)));
}

/* The same from a generic address, which may be in shared memory. */
DEVICE uint32_t load_generic_if(bool wanted, uint64_t from) {
    uint32_t value = 0;
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n@wanted ld.u32 %0, [%1];\n}"
                 : "+r"(value)
                 : "l"(from), "r"(static_cast<uint32_t>(wanted))
                 : "memory");
    return value;
}

DEVICE uint4 load_generic_vec16_if(bool wanted, uint64_t from) {
    uint4 value = {};
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %5, 0;\n@wanted ld.v4.u32 {%0, %1, %2, %3}, [%4];\n}"
                 : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
                 : "l"(from), "r"(static_cast<uint32_t>(wanted))
                 : "memory");
    return value;
}

DEVICE uint64_t generic_address(uint32_t shared) {
    uint64_t address = shared;
    asm("cvta.shared.u64 %0, %0;" : "+l"(address));
    return address;
}

/* For bytes that are read only once. */
DEVICE uint4 load_evict_first_if(bool wanted, const void *from) {
    uint4 value = {};
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %5, 0;\n@wanted ld.global.cs.v4.u32 {%0, %1, %2, "
                 "%3}, [%4];\n}"
                 : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
                 : "l"(from), "r"(static_cast<uint32_t>(wanted)));
    return value;
}

DEVICE void load_shared_if(bool wanted, const void *from, uint4 &value) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %5, 0;\n@wanted ld.shared.v4.u32 {%0, %1, %2, "
                 "%3}, [%4];\n}"
                 : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
                 : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(from))), "r"(static_cast<uint32_t>(wanted))
                 : "memory");
}

DEVICE void store_shared_if(bool wanted, uint32_t to, float value) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n@wanted st.shared.f32 [%0], %1;\n}" ::"r"(to),
                 "f"(value), "r"(static_cast<uint32_t>(wanted))
                 : "memory");
}

DEVICE void store_shared_if(bool wanted, uint32_t to, uint4 value) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %5, 0;\n@wanted st.shared.v4.u32 [%0], {%1, %2, "
                 "%3, %4};\n}" ::"r"(to),
                 "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(static_cast<uint32_t>(wanted))
                 : "memory");
}

DEVICE void store_if(bool wanted, float *to, float value) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n@wanted st.global.f32 [%0], %1;\n}" ::"l"(to),
                 "f"(value), "r"(static_cast<uint32_t>(wanted)));
}

DEVICE void store_if(bool wanted, uint16_t *to, uint16_t value) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n@wanted st.global.u16 [%0], %1;\n}" ::"l"(to),
                 "h"(value), "r"(static_cast<uint32_t>(wanted)));
}

DEVICE void store_if(bool wanted, void *to, uint4 value) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %5, 0;\n@wanted st.global.v4.u32 [%0], {%1, %2, "
                 "%3, %4};\n}" ::"l"(to),
                 "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(static_cast<uint32_t>(wanted)));
}

DEVICE int low_bits(const void *address, int mask) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(address)) & mask;
}

/* A named barrier for some threads of a block. Each warp must reach it converged. */
DEVICE void sync_among(int barrier, int threads) {
    __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

template <int THREADS> DEVICE void sync_among(int barrier) {
    __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

/* Counts toward such a barrier, without waiting at it. */
template <int THREADS> DEVICE void arrive_among(int barrier) {
    __syncwarp();
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

DEVICE uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename T> DEVICE T *shared_pointer(uint32_t address) {
    return static_cast<T *>(__cvta_shared_to_generic(address));
}

#if __CUDA_ARCH__ >= 800
constexpr bool HAS_CP_ASYNC = true;

/* Copies 16 bytes. Both addresses are multiples of 16. */
DEVICE void cp_async(uint32_t to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void cp_async_if(bool wanted, uint32_t to, const void *from) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n@wanted cp.async.cg.shared.global [%0], [%1], 16;\n}" ::"r"(
            to),
        "l"(from), "r"(static_cast<uint32_t>(wanted))
        : "memory");
}

DEVICE void cp_async_or_zeros(uint32_t to, const void *from, bool zeros) {
    asm volatile("{\n.reg .pred zeros;\nsetp.ne.u32 zeros, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, "
                 "zeros;\n}" ::"r"(to),
                 "l"(from), "r"(static_cast<uint32_t>(zeros))
                 : "memory");
}

/* Copies only the first `size` bytes, and writes zeros for the rest of the 16. */
DEVICE void cp_async(uint32_t to, const void *from, int size) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
}

/* For bytes that are read only once. L2 evicts them first, so that code, activations and the KV cache can stay. `to`
 * must be a constant away from a result of in_one_register, or ptxas 13.0 may make an illegal instruction of this. */
DEVICE void cp_async_evict_first_if(bool wanted, uint32_t to, const void *from) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n@wanted "
                 "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %3;\n}" ::"r"(to),
                 "l"(from), "r"(static_cast<uint32_t>(wanted)), "l"(policy)
                 : "memory");
}

DEVICE void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all but the last PENDING groups that this thread has committed. */
template <int PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void cp_async_wait_all() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}
#else
constexpr bool HAS_CP_ASYNC = false;

/* Turing has no cp.async, so it copies through registers and nothing is left to wait for. Unless `size` is 0 it reads
 * all 16 bytes. */
DEVICE void cp_async(uint32_t to, const void *from, int size = 16) {
    const uint4 vec16 = size ? __ldcg(static_cast<const uint4 *>(from)) : uint4{};
    const auto kept = [&](int word) { return __funnelshift_lc(~0U, 0, max(size - 4 * word, 0) * 8); };
    *static_cast<uint4 *>(__cvta_shared_to_generic(to)) = {vec16.x & kept(0), vec16.y & kept(1), vec16.z & kept(2),
                                                           vec16.w & kept(3)};
}

DEVICE void cp_async_or_zeros(uint32_t to, const void *from, bool zeros) {
    cp_async(to, from, zeros ? 0 : 16);
}

DEVICE void cp_async_evict_first_if(bool wanted, uint32_t to, const void *from) {
    if (wanted) {
        cp_async(to, from);
    }
}

DEVICE void cp_async_if(bool wanted, uint32_t to, const void *from) {
    if (wanted) {
        cp_async(to, from);
    }
}

DEVICE void cp_async_commit() {}

template <int PENDING> DEVICE void cp_async_wait() {}

DEVICE void cp_async_wait_all() {}
#endif

constexpr int L2_FETCH = 64; /* the bytes that L2 takes from memory at a time */

/* L2 is coherent, so a prefetch is safe even while an earlier kernel still writes there. */
DEVICE void prefetch_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

DEVICE void prefetch_l2_if(bool wanted, const void *address) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %1, 0;\n@wanted prefetch.global.L2 [%0];\n}" ::"l"(address),
        "r"(static_cast<uint32_t>(wanted)));
}

DEVICE void prefetch_l1(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address) : "memory");
}

/* The compiler would split this load in two. */
DEVICE float2 load_shared_pair(uint32_t address) {
    float2 pair;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address) : "memory");
    return pair;
}

DEVICE void ldmatrix(uint32_t (&out)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(row)
                 : "memory");
}

DEVICE void ldmatrix_trans(uint32_t (&out)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(row)
                 : "memory");
}

/* One m16n8k16 MMA of f16: acc += a * b. Turing takes it in two halves.
 * With g = lane / 4 and t = lane % 4, a lane holds these elements:
 *
 *               k = 2t, 2t+1   k = 2t+8, 2t+9                   column 2t   column 2t+1
 *   row g           a[0]           a[2]              row g        acc[0]       acc[1]
 *   row g + 8       a[1]           a[3]              row g + 8    acc[2]       acc[3]
 *   column g        b0             b1
 *
 * https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float */
DEVICE void mma(float *acc, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
}

/* The first half of that, with k = 8. */
DEVICE void mma_half_depth(float (&acc)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a0), "r"(a1), "r"(b));
}

/* One m16n8k32 MMA of bytes. Turing takes 8 rows and 16 bytes at a time.
 * https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16832 */
#if __CUDA_ARCH__ >= 800
#define MMA_OF_BYTES(types)                                                                                            \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "           \
        "{%0, %1, %2, %3};"                                                                                            \
        : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])                                                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#else
#define MMA_OF_BYTES(types)                                                                                            \
    _Pragma("unroll") for (int i = 0; i < 4; i++) asm("mma.sync.aligned.m8n8k16.row.col.s32." types                    \
                                                      ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(acc[i % 2 * 2]),   \
                                                      "+r"(acc[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i / 2 ? b1 : b0))
#endif

/* Signed bytes times unsigned bytes. */
DEVICE void mma_bytes(int32_t (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    MMA_OF_BYTES("s8.u8");
}

DEVICE void mma_signed_bytes(int32_t (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    MMA_OF_BYTES("s8.s8");
}

/* Unsigned codes times signed bytes. */
DEVICE void mma_codes(int32_t (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    MMA_OF_BYTES("u8.s8");
}

DEVICE void mma_unsigned_bytes(int32_t (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    MMA_OF_BYTES("u8.u8");
}

/* Computes (value & mask) | bits in one instruction. With two constants the compiler would spend two. */
DEVICE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
    return result;
}

/* The same for (value & mask) ^ bits. */
DEVICE uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
    return result;
}

/* Like __byte_perm, but the selector is not masked: a nibble of 8 or more fills its byte with the chosen byte's
 * sign. */
DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

/* Arithmetic on pairs of f16, rounded to nearest. The explicit rounding keeps ptxas from fusing the operations. */
DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
    uint32_t result;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    uint32_t result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

/* Raises each half of `largest` to the magnitude in that half of `pair`, with NaN on top. */
template <bool BF16> DEVICE uint32_t raise_pair(uint32_t largest, uint32_t pair) {
#if __CUDA_ARCH__ >= 800
    if constexpr (BF16) {
        asm("{\n.reg .b32 size;\nabs.bf16x2 size, %1;\nmax.NaN.bf16x2 %0, %0, size;\n}" : "+r"(largest) : "r"(pair));
    } else {
        asm("{\n.reg .b32 size;\nabs.f16x2 size, %1;\nmax.NaN.f16x2 %0, %0, size;\n}" : "+r"(largest) : "r"(pair));
    }
    return largest;
#else
    return __vmaxu2(largest, pair & 0x7FFF7FFF);
#endif
}

/* 2^x, in bits that differ between cards. So no batch-invariant kernel may call it. */
DEVICE float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

DEVICE uint32_t pack_f16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t result;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
    return result;
#else
    return ls_to_f16(low) | static_cast<uint32_t>(ls_to_f16(high)) << 16;
#endif
}

#endif
