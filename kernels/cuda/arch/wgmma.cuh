/* Warpgroup matrix products: 64 rows across four warps, whose sums lie in registers as those of mma do.
 * An operand in shared memory is a panel: rows of 128 bytes along K, starting at a multiple of 1,024 bytes,
 * with the 16-byte units of row r in the order unit ^ (r % 8). */
#ifndef LS_CUDA_ARCH_WGMMA_CUH
#define LS_CUDA_ARCH_WGMMA_CUH

#include "kernels/cuda/arch/ptx_sm90.cuh"
#include "kernels/cuda/config/tile_tables.h"

constexpr int WARPGROUP = 128;
constexpr int PANEL_ROW = LS_PANEL_ROW;
constexpr int PANEL_ALIGNMENT = LS_PANEL_ALIGNMENT;
constexpr int UNIT = LS_UNIT;

/* Where a unit lies in panels of `rows` rows that follow one another along K. */
DEVICE int panel_offset(int rows, int row, int unit) {
    return ((unit >> 3) * rows + row) * PANEL_ROW + ((unit ^ row) & 7) * UNIT;
}

DEVICE char *align_to_panel(char *shared) {
    return shared + (-shared_address(shared) & (PANEL_ALIGNMENT - 1));
}

/* `address` is that of the first row, plus 32 bytes for each step along K. */
DEVICE uint64_t panel_descriptor(uint32_t address) {
    constexpr uint64_t SWIZZLE_128 = uint64_t{1} << 62;
    constexpr uint64_t EIGHT_ROWS = uint64_t{PANEL_ALIGNMENT / UNIT} << 32;
    return SWIZZLE_128 | EIGHT_ROWS | 1U << 16 | (address & 0x3FFFF) >> 4;
}

/* An operand may also lie in strips: 16 bytes along K of every row, with the rows in order. A step takes two strips. */
DEVICE uint64_t strip_descriptor(uint32_t address, uint32_t strip_bytes) {
    constexpr uint64_t EIGHT_ROWS = uint64_t{8} << 32;
    return EIGHT_ROWS | strip_bytes / UNIT << 16 | (address & 0x3FFFF) >> 4;
}

/* The reverse of load_matrices. */
DEVICE void store_matrices(uint32_t row, const uint32_t (&in)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(in[0]), "r"(in[1]),
                 "r"(in[2]), "r"(in[3])
                 : "memory");
}

/* Comes between writes to registers and the products that read them. */
DEVICE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* The compiler takes a product to be done when it is issued. This keeps a register's other uses on their side of
 * a begin or an await. */
DEVICE void pin(float &value) {
    asm volatile("" : "+f"(value)::"memory");
}

DEVICE void pin(int32_t &value) {
    asm volatile("" : "+r"(value)::"memory");
}

DEVICE void pin(uint32_t &value) {
    asm volatile("" : "+r"(value)::"memory");
}

template <typename T, int COUNT> DEVICE void pin(T (&values)[COUNT]) {
#pragma unroll
    for (T &value : values) {
        pin(value);
    }
}

/* clang-format off */
#define LS_SUMS_4(c, i)  c(sums[i]), c(sums[(i) + 1]), c(sums[(i) + 2]), c(sums[(i) + 3])
#define LS_SUMS_8(c, i)  LS_SUMS_4(c, i), LS_SUMS_4(c, (i) + 4)
#define LS_SUMS_16(c, i) LS_SUMS_8(c, i), LS_SUMS_8(c, (i) + 8)
#define LS_SUMS_32(c, i) LS_SUMS_16(c, i), LS_SUMS_16(c, (i) + 16)
#define LS_SUMS_64(c, i) LS_SUMS_32(c, i), LS_SUMS_32(c, (i) + 32)
#define LS_SUMS_96(c, i) LS_SUMS_64(c, i), LS_SUMS_32(c, (i) + 64)
#define LS_SLOTS_4  "%0, %1, %2, %3"
#define LS_SLOTS_8  LS_SLOTS_4 ", %4, %5, %6, %7"
#define LS_SLOTS_16 LS_SLOTS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LS_SLOTS_32 LS_SLOTS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LS_SLOTS_64 LS_SLOTS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                                ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LS_SLOTS_96 LS_SLOTS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
                                ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
/* The operands after the sums: a and b, then the flag. */
#define LS_AFTER_4  "{%4, %5, %6, %7}, %8"
#define LS_AFTER_8  "{%8, %9, %10, %11}, %12"
#define LS_AFTER_16 "{%16, %17, %18, %19}, %20"
#define LS_AFTER_32 "{%32, %33, %34, %35}, %36"
#define LS_AFTER_64 "{%64, %65, %66, %67}, %68"
#define LS_FLAG_4  "%9"
#define LS_FLAG_8  "%13"
#define LS_FLAG_16 "%21"
#define LS_FLAG_32 "%37"
#define LS_FLAG_64 "%69"
#define LS_WGMMA(count, constraint, shape_and_types, options)                                            \
    asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, " LS_FLAG_##count ", 0;\n"                      \
                 "wgmma.mma_async.sync.aligned." shape_and_types " {" LS_SLOTS_##count "}, "             \
                 LS_AFTER_##count ", keep" options ";\n}"                                                \
                 : LS_SUMS_##count(constraint, 0)                                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(keep))

/* One step of 16 for twice as many columns as a thread has sums. Unless `keep`, the sums start from zero. */
#define LS_FLOAT_PRODUCT(count, columns)                                                                 \
    template <bool BF16>                                                                                 \
    DEVICE void wgmma(float (&sums)[count], const uint32_t (&a)[4], uint64_t b, uint32_t keep) {         \
        if constexpr (BF16) {                                                                            \
            LS_WGMMA(count, "+f", "m64n" #columns "k16.f32.bf16.bf16", ", 1, 1, 0");                     \
        } else {                                                                                         \
            LS_WGMMA(count, "+f", "m64n" #columns "k16.f32.f16.f16", ", 1, 1, 0");                       \
        }                                                                                                \
    }
LS_FLOAT_PRODUCT(16, 32)
LS_FLOAT_PRODUCT(32, 64)
LS_FLOAT_PRODUCT(64, 128)

/* One step of 32 signed bytes times unsigned bytes. */
#define LS_BYTE_PRODUCT(count, columns)                                                                  \
    DEVICE void wgmma_bytes(int32_t (&sums)[count], const uint32_t (&a)[4], uint64_t b) {                \
        const uint32_t keep = 1;                                                                         \
        LS_WGMMA(count, "+r", "m64n" #columns "k32.s32.s8.u8", "");                                      \
    }
LS_BYTE_PRODUCT(4, 8)
LS_BYTE_PRODUCT(8, 16)
LS_BYTE_PRODUCT(16, 32)

/* The same with both operands in shared memory. */
template <int COLUMNS> DEVICE void wgmma_strips(int32_t *sums, uint64_t a, uint64_t b) {
    static_assert(COLUMNS == 64 || COLUMNS == 192, "no other shape is spelled out");
    if constexpr (COLUMNS == 64) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.u8 {" LS_SLOTS_32 "}, %32, %33, 1;"
                     : LS_SUMS_32("+r", 0) : "l"(a), "l"(b));
    } else {
        asm volatile("wgmma.mma_async.sync.aligned.m64n192k32.s32.s8.u8 {" LS_SLOTS_96 "}, %96, %97, 1;"
                     : LS_SUMS_96("+r", 0) : "l"(a), "l"(b));
    }
}

/* One step of 16 f16 for 64 columns, with both operands in shared memory. */
DEVICE void wgmma_panels(float (&sums)[32], uint64_t a, uint64_t b, uint32_t keep) {
    asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, %34, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" LS_SLOTS_32 "}, %32, %33, keep, 1, 1, 0, 0;\n}"
                 : LS_SUMS_32("+f", 0)
                 : "l"(a), "l"(b), "r"(keep));
}
/* clang-format on */

#endif
