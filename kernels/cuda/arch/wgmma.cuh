/* wgmma: an MMA of 64 rows by a warpgroup of four warps. Each warp's accumulators are laid out as those of mma.sync.
 *
 * An operand in shared memory is an smem tile. It starts at a multiple of 1,024 bytes, and each of its rows holds 128
 * bytes along K, which are eight vec16s. They have the 128-byte swizzle: vec16 v of row r lies at position v ^ (r % 8),
 * so that the same vec16 of eight rows falls in different banks.
 *
 *   position   0  1  2  3  4  5  6  7
 *   row 0      0  1  2  3  4  5  6  7
 *   row 1      1  0  3  2  5  4  7  6
 *   row 2      2  3  0  1  6  7  4  5
 *    ...
 *   row 7      7  6  5  4  3  2  1  0      row 8 is like row 0
 *
 * https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout */
#ifndef LS_CUDA_ARCH_WGMMA_CUH
#define LS_CUDA_ARCH_WGMMA_CUH

#include "kernels/cuda/arch/ptx_sm90.cuh"
#include "kernels/cuda/config/tile_tables.h"

constexpr int WARPGROUP = 128;
constexpr int SMEM_TILE_ROW = LS_SMEM_TILE_ROW;
constexpr int SMEM_TILE_ALIGNMENT = LS_SMEM_TILE_ALIGNMENT;
constexpr int VEC16 = LS_VEC16;

/* The byte offset of a vec16, in smem tiles of `rows` rows that follow one another along K. */
DEVICE int smem_tile_offset(int rows, int row, int vec16) {
    return ((vec16 >> 3) * rows + row) * SMEM_TILE_ROW + ((vec16 ^ row) & 7) * VEC16;
}

DEVICE char *align_to_smem_tile(char *shared) {
    return shared + (-shared_address(shared) & (SMEM_TILE_ALIGNMENT - 1));
}

/* The matrix descriptor of an smem tile. `address` is that of its first row, plus 32 bytes for each MMA along K.
 * https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor */
DEVICE uint64_t smem_tile_descriptor(uint32_t address) {
    constexpr uint64_t SWIZZLE_128 = uint64_t{1} << 62;
    constexpr uint64_t EIGHT_ROWS = uint64_t{SMEM_TILE_ALIGNMENT / VEC16} << 32;
    return SWIZZLE_128 | EIGHT_ROWS | 1U << 16 | (address & 0x3FFFF) >> 4;
}

/* The same from its low word, which has the address. Stepping through smem tiles then takes only 32-bit additions. */
DEVICE uint64_t smem_tile_descriptor_from(uint32_t low) {
    uint64_t descriptor;
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(descriptor)
        : "r"(low), "r"(static_cast<uint32_t>(smem_tile_descriptor(0) >> 32)));
    return descriptor;
}

/* The low word for an operand whose rows lie along K. Each 64 of its columns are an smem tile, `apart` bytes after the
 * one before. */
DEVICE uint32_t transposed_descriptor_low(uint32_t address, uint32_t apart) {
    return apart / VEC16 << 16 | (address & 0x3FFFF) >> 4;
}

/* The descriptor of an operand without a swizzle. It lies in strips: a strip holds the same 16 bytes along K of every
 * row, with the rows in order. One MMA reads two strips. */
DEVICE uint64_t strip_descriptor(uint32_t address, uint32_t strip_bytes) {
    constexpr uint64_t EIGHT_ROWS = uint64_t{8} << 32;
    return EIGHT_ROWS | strip_bytes / VEC16 << 16 | (address & 0x3FFFF) >> 4;
}

/* The reverse of ldmatrix. */
DEVICE void stmatrix(uint32_t row, const uint32_t (&in)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(in[0]), "r"(in[1]),
                 "r"(in[2]), "r"(in[3])
                 : "memory");
}

/* It must come between writes to registers and the wgmmas that read them. */
DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* The compiler takes a wgmma to be done once it is issued. This keeps it from moving other uses of a register across
 * wgmma_fence or wgmma_wait. */
DEVICE void fence_operand(float &value) {
    asm volatile("" : "+f"(value)::"memory");
}

DEVICE void fence_operand(int32_t &value) {
    asm volatile("" : "+r"(value)::"memory");
}

DEVICE void fence_operand(uint32_t &value) {
    asm volatile("" : "+r"(value)::"memory");
}

template <typename T, int COUNT> DEVICE void fence_operand(T (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        fence_operand(values[i]);
    }
}

/* clang-format off */
#define LS_ACC_4(c, i)  c(acc[i]), c(acc[(i) + 1]), c(acc[(i) + 2]), c(acc[(i) + 3])
#define LS_ACC_8(c, i)  LS_ACC_4(c, i), LS_ACC_4(c, (i) + 4)
#define LS_ACC_16(c, i) LS_ACC_8(c, i), LS_ACC_8(c, (i) + 8)
#define LS_ACC_24(c, i) LS_ACC_16(c, i), LS_ACC_8(c, (i) + 16)
#define LS_ACC_32(c, i) LS_ACC_16(c, i), LS_ACC_16(c, (i) + 16)
#define LS_ACC_48(c, i) LS_ACC_32(c, i), LS_ACC_16(c, (i) + 32)
#define LS_ACC_64(c, i) LS_ACC_32(c, i), LS_ACC_32(c, (i) + 32)
#define LS_ACC_96(c, i) LS_ACC_64(c, i), LS_ACC_32(c, (i) + 64)
#define LS_REGS_4  "%0, %1, %2, %3"
#define LS_REGS_8  LS_REGS_4 ", %4, %5, %6, %7"
#define LS_REGS_16 LS_REGS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LS_REGS_24 LS_REGS_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define LS_REGS_32 LS_REGS_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define LS_REGS_40 LS_REGS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define LS_REGS_48 LS_REGS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define LS_REGS_56 LS_REGS_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define LS_REGS_64 LS_REGS_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define LS_REGS_96 LS_REGS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
                              ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
/* The operands after the accumulators: a and b, then the flag. */
#define LS_AFTER_4  "{%4, %5, %6, %7}, %8"
#define LS_AFTER_8  "{%8, %9, %10, %11}, %12"
#define LS_AFTER_16 "{%16, %17, %18, %19}, %20"
#define LS_AFTER_24 "{%24, %25, %26, %27}, %28"
#define LS_AFTER_32 "{%32, %33, %34, %35}, %36"
#define LS_AFTER_48 "{%48, %49, %50, %51}, %52"
#define LS_AFTER_64 "{%64, %65, %66, %67}, %68"
#define LS_FLAG_4  "%9"
#define LS_FLAG_8  "%13"
#define LS_FLAG_16 "%21"
#define LS_FLAG_24 "%29"
#define LS_FLAG_32 "%37"
#define LS_FLAG_64 "%69"
#define LS_WGMMA(count, constraint, shape_and_types, options)                               \
    asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, " LS_FLAG_##count ", 0;\n"         \
                 "wgmma.mma_async.sync.aligned." shape_and_types " {" LS_REGS_##count "}, " \
                 LS_AFTER_##count ", keep" options ";\n}"                                   \
                 : LS_ACC_##count(constraint, 0)                                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(keep))

/* One f16 wgmma with k = 16, on the first COLUMNS / 2 accumulators. wgmma_anew starts them from zero, which tells the
 * compiler that their registers were free until then. */
template <int COLUMNS> DEVICE void wgmma(float *acc, const uint32_t (&a)[4], uint64_t b);
template <int COLUMNS> DEVICE void wgmma_anew(float *acc, const uint32_t (&a)[4], uint64_t b);

#define LS_FLOAT_PRODUCT(name, count, columns, constraint, keep)                                    \
    template <> METHOD void name<columns>(float *acc, const uint32_t (&a)[4], uint64_t b) {         \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 "                \
                     "{" LS_REGS_##count "}, " LS_AFTER_##count ", " #keep ", 1, 1, 0;"             \
                     : LS_ACC_##count(constraint, 0)                                                \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                         \
    }
#define LS_FLOAT_PRODUCTS(count, columns)           \
    LS_FLOAT_PRODUCT(wgmma, count, columns, "+f", 1) \
    LS_FLOAT_PRODUCT(wgmma_anew, count, columns, "=f", 0)
LS_FLOAT_PRODUCTS(16, 32)
LS_FLOAT_PRODUCTS(24, 48)
LS_FLOAT_PRODUCTS(32, 64)
LS_FLOAT_PRODUCTS(48, 96)
LS_FLOAT_PRODUCTS(64, 128)

/* The same with the rows of b along K. It adds to the accumulators. */
#define LS_TRANSPOSED_PRODUCT(count, columns)                                               \
    DEVICE void wgmma_transposed(float (&acc)[count], const uint32_t (&a)[4], uint64_t b) { \
        const uint32_t keep = 1;                                                            \
        LS_WGMMA(count, "+f", "m64n" #columns "k16.f32.f16.f16", ", 1, 1, 1");              \
    }
LS_TRANSPOSED_PRODUCT(32, 64)
LS_TRANSPOSED_PRODUCT(64, 128)

/* One wgmma with k = 32, of signed bytes times unsigned bytes. */
#define LS_BYTE_PRODUCT(count, columns)                                                  \
    DEVICE void wgmma_bytes(int32_t (&acc)[count], const uint32_t (&a)[4], uint64_t b) { \
        const uint32_t keep = 1;                                                         \
        LS_WGMMA(count, "+r", "m64n" #columns "k32.s32.s8.u8", "");                      \
    }
LS_BYTE_PRODUCT(4, 8)
LS_BYTE_PRODUCT(8, 16)
LS_BYTE_PRODUCT(16, 32)
LS_BYTE_PRODUCT(24, 48)
LS_BYTE_PRODUCT(32, 64)

/* The same of unsigned bytes times signed bytes. */
#define LS_LIMB_PRODUCT(count, columns)                                                  \
    DEVICE void wgmma_limbs(int32_t (&acc)[count], const uint32_t (&a)[4], uint64_t b) { \
        const uint32_t keep = 1;                                                         \
        LS_WGMMA(count, "+r", "m64n" #columns "k32.s32.u8.s8", "");                      \
    }
LS_LIMB_PRODUCT(32, 64)
LS_LIMB_PRODUCT(64, 128)

/* One wgmma of signed bytes with 128 columns, with both operands in shared memory. */
DEVICE void wgmma_signed_bytes(int32_t (&acc)[64], uint64_t a, uint64_t b, uint32_t keep) {
    asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, %66, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" LS_REGS_64 "}, %64, %65, keep;\n}"
                 : LS_ACC_64("+r", 0)
                 : "l"(a), "l"(b), "r"(keep));
}

/* The same with a in registers. */
DEVICE void wgmma_signed_bytes(int32_t (&acc)[64], const uint32_t (&a)[4], uint64_t b, uint32_t keep) {
    LS_WGMMA(64, "+r", "m64n128k32.s32.s8.s8", "");
}

/* One f16 wgmma with k = 16 and 32 or 64 columns, with both operands in shared memory. */
DEVICE void wgmma_smem_tiles(float (&acc)[16], uint64_t a, uint64_t b, uint32_t keep) {
    asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, %18, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {" LS_REGS_16 "}, %16, %17, keep, 1, 1, 0, 0;\n}"
                 : LS_ACC_16("+f", 0)
                 : "l"(a), "l"(b), "r"(keep));
}

DEVICE void wgmma_smem_tiles(float (&acc)[32], uint64_t a, uint64_t b, uint32_t keep) {
    asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, %34, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" LS_REGS_32 "}, %32, %33, keep, 1, 1, 0, 0;\n}"
                 : LS_ACC_32("+f", 0)
                 : "l"(a), "l"(b), "r"(keep));
}
/* clang-format on */

#endif
