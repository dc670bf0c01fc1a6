# The frozen kernels of numerics 1, once for each instruction set. kernels/numerics1/numerics1.h declares them.
function(add_numerics1_kernels name)
    set(folder ${PROJECT_SOURCE_DIR}/kernels/numerics1)
    add_library(numerics1-${name} OBJECT ${folder}/matmul.c ${folder}/attention.c)
    target_compile_definitions(numerics1-${name} PRIVATE LS_NUMERICS1_MATMUL=ls_numerics1_matmul_${name}
                               LS_NUMERICS1_ATTENTION=ls_numerics1_attention_${name})
    target_compile_options(numerics1-${name} PRIVATE -fopenmp-simd -fno-math-errno -fno-trapping-math ${ARGN})
    target_link_libraries(ggml-lockstep PRIVATE numerics1-${name})
    if(ARGN) # lint needs only one of the builds
        set_target_properties(numerics1-${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    endif()
endfunction()

add_numerics1_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_numerics1_kernels(avx2 -mavx2 -mfma)
    add_numerics1_kernels(avx512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()
