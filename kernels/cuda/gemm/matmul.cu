/* The entry point of matmul on a GPU. It launches the kernels of a product in order. */
#include "kernels/cuda/gemm/matmul.cuh"

static int launch_mainloop(const ls_matmul_args &args, const ls_launch_config *how) {
    if (args.tile.kernel == LS_GEMM_SM80) {
        return launch_gemm_sm80(args, how);
    }
#define LAUNCH(type_group)                                                                                             \
    case LS_TYPE_GROUP_##type_group:                                                                                   \
        return args.tile.kernel == LS_GEMM_SM90 ? launch_gemm_sm90<LS_TYPE_GROUP_##type_group>(args, how)              \
                                                : launch_gemv<LS_TYPE_GROUP_##type_group>(args, how);
    switch (ls_type_group_of(args.parts[0].type)) {
#ifdef LS_WITH_HOPPER
        LS_TYPE_GROUPS(LAUNCH)
#endif
    default: return cudaErrorInvalidValue;
    }
}

int ls_cuda_matmul(const ls_matmul_args *args, const ls_launch_config *how) {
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
