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

function(add_decode_instances list macro uses_wgmma)
    read_rows(kernels/cuda/config/decode_tiles.h ${macro} tiles)
    foreach(tile IN LISTS tiles)
        string(REPLACE "," "_" name "attention_decode_${tile}_${uses_wgmma}")
        add_instance(${list} ${name} attention/decode/kernel.cuh
                     "launch_decode_tiles<${tile}, ${uses_wgmma}>(const ls_attention_args &, const ls_launch_config *, int, int)")
    endforeach()
    set(${list} ${${list}} PARENT_SCOPE)
endfunction()
add_decode_instances(cuda_kernels LS_DECODE_TILES false)
add_decode_instances(hopper_kernels LS_WGMMA_DECODE_TILES true)

read_rows(kernels/cuda/config/online_tiles.h LS_ONLINE_TILES online_tiles)
foreach(tile IN LISTS online_tiles)
    string(REPLACE "," "_" name "attention_online_${tile}")
    add_instance(cuda_kernels ${name} attention/online.cuh
                 "launch_online_tiles<${tile}, false>(const ls_attention_args &, const ls_launch_config *)")
endforeach()

read_rows(kernels/cuda/config/online_tiles.h LS_WGMMA_ONLINE_TILES online_tiles)
foreach(tile IN LISTS online_tiles)
    string(REPLACE "," "_" name "attention_online_wgmma_${tile}")
    add_instance(hopper_kernels ${name} attention/online.cuh
                 "launch_online_tiles<${tile}, true>(const ls_attention_args &, const ls_launch_config *)")
endforeach()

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
