/* The entry point of matmul on a GPU. It launches the kernels of a product in order. */
#include "kernels/cuda/gemm/few_rows.cuh"
#include "kernels/cuda/gemm/matmul.cuh"
#include "kernels/cuda/gemm/short_stack.cuh"

template <int TYPE_GROUP> static int launch_for_group(const ls_matmul_args &args, const ls_launch_config *how) {
    switch (args.tile.kernel) {
    case LS_GEMV: return launch_gemv<TYPE_GROUP>(args, how);
#ifdef LS_WITH_HOPPER
    case LS_GEMM_SM90: return launch_gemm_sm90<TYPE_GROUP>(args, how);
#endif
    case LS_GEMM_MMA: return launch_gemm_mma<TYPE_GROUP>(args, how);
    case LS_GEMM_INT8: return launch_gemm_int8(args, how);
    default: return cudaErrorInvalidValue;
    }
}

static int launch_mainloop(const ls_matmul_args &args, const ls_launch_config *how) {
#define LAUNCH(type_group)                                                                                             \
    case LS_TYPE_GROUP_##type_group: return launch_for_group<LS_TYPE_GROUP_##type_group>(args, how);
    switch (ls_type_group_of(args.parts[0].type)) {
        LS_TYPE_GROUPS(LAUNCH)
    default: return cudaErrorInvalidValue;
    }
}

int ls_cuda_matmul(const ls_matmul_args *args, const ls_launch_config *how) {
    if (has_few_rows(*args, how)) {
        return launch_few_rows(*args, how);
    }
    if (is_short_stack(*args, how)) {
        return launch_short_stack(*args, how);
    }
    if (args->gemv.converts) {
        return launch_mainloop(*args, how);
    }
    const ls_launch_config next = config_for_next_kernel(how);
    if (args->dispatch == LS_SORTED) {
        if (const int code = launch_sort_by_expert(*args, how)) {
            return code;
        }
        how = &next;
    }
    if (const int code = launch_conversion(*args, how)) {
        return code;
    }
    if (const int code = launch_mainloop(*args, &next)) {
        return code;
    }
    return args->split_k > 1 ? launch_split_k_reduce(*args, &next) : 0;
}
