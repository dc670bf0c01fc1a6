# The CUDA sources that are generated: one for each instance of a large kernel template, so that they build in parallel.

# Adds a source that instantiates a launcher to `list`: cuda_kernels, for every architecture, or hopper_kernels, for
# sm_90a alone. The header is named from kernels/cuda/.
function(add_instance list name header launcher)
    set(source ${PROJECT_BINARY_DIR}/${name}.cu)
    file(CONFIGURE OUTPUT ${source} @ONLY CONTENT "#include \"kernels/cuda/@header@\"\n\ntemplate int @launcher@;\n")
    set(${list} ${source} ${${list}} PARENT_SCOPE)
endfunction()

# The rows X(a, b, ...) of a list macro in a header, each as a,b,...
function(read_rows header macro result)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
    file(READ ${header} text)
    string(REPLACE "\\\n" "" text "${text}")
    string(REGEX MATCH "#define ${macro}\\(X\\)([^\n]*)" definition "${text}")
    string(REGEX MATCHALL "X\\([^)]*\\)" rows "${CMAKE_MATCH_1}")
    if(NOT rows)
        message(FATAL_ERROR "${header} has no rows of ${macro}")
    endif()
    list(TRANSFORM rows REPLACE "X\\(|[ )]" "")
    set(${result} ${rows} PARENT_SCOPE)
endfunction()

# Adds attention's tiles of a kind, decode or online: those with mma.sync for every card, and those with wgmma for Hopper.
function(add_attention_instances kind header parameters)
    set(lists cuda_kernels hopper_kernels)
    set(prefixes LS LS_WGMMA)
    set(flags false true)
    string(TOUPPER ${kind} upper)
    foreach(list prefix uses_wgmma IN ZIP_LISTS lists prefixes flags)
        read_rows(kernels/cuda/config/${kind}_tiles.h ${prefix}_${upper}_TILES tiles)
        foreach(tile IN LISTS tiles)
            string(REPLACE "," "_" name "attention_${kind}_${tile}_${uses_wgmma}")
            add_instance(${list} ${name} ${header} "launch_${kind}_tiles<${tile}, ${uses_wgmma}>(${parameters})")
        endforeach()
        set(${list} ${${list}} PARENT_SCOPE)
    endforeach()
endfunction()

set(attention_parameters "const ls_attention_args &, const ls_launch_config *")
add_attention_instances(decode attention/decode/kernel.cuh "${attention_parameters}, int, int")
add_attention_instances(online attention/online.cuh "${attention_parameters}")

read_rows(kernels/numerics/formats.h LS_TYPE_GROUPS type_groups)
set(matmul_parameters "const ls_matmul_args &, const ls_launch_config *")

foreach(group IN LISTS type_groups)
    add_instance(cuda_kernels gemv_${group} gemm/gemv.cuh "launch_gemv<LS_TYPE_GROUP_${group}>(${matmul_parameters})")
endforeach()

foreach(group IN LISTS type_groups)
    add_instance(hopper_kernels gemm_sm90_${group} gemm/gemm_sm90.cuh
                 "launch_gemm_sm90<LS_TYPE_GROUP_${group}>(${matmul_parameters})")
    add_instance(cuda_kernels gemm_mma_${group} gemm/gemm_mma.cuh
                 "launch_gemm_mma<LS_TYPE_GROUP_${group}>(${matmul_parameters})")
endforeach()
