# These link the CPU's kernels themselves, and need no host.
set(cpu ${PROJECT_SOURCE_DIR}/kernels/cpu)
file(GLOB plain_kernels CONFIGURE_DEPENDS ${cpu}/reference/*.c)
add_library(lockstep-test-cpu STATIC ${cpu}/pool.c ${cpu}/unpack.c ${plain_kernels})
target_link_libraries(lockstep-test-cpu PUBLIC Threads::Threads m)
set_target_properties(lockstep-test-cpu PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_executable(lockstep-pool pool.c)
target_link_libraries(lockstep-pool PRIVATE lockstep-test-cpu)

foreach(set avx2 avx512 neon)
    if(TARGET cpu-${set})
        add_executable(lockstep-products-${set} products.c
                       "$<FILTER:$<TARGET_OBJECTS:cpu-${set}>,INCLUDE,/cpu/(matmul/|norm)>")
        add_executable(lockstep-kernels-${set} kernels.c
                       "$<FILTER:$<TARGET_OBJECTS:cpu-${set}>,INCLUDE,/cpu/(attention|misc)/>")
        foreach(program products kernels)
            target_compile_definitions(lockstep-${program}-${set} PRIVATE LS_SIMD=${set})
            target_link_libraries(lockstep-${program}-${set} PRIVATE lockstep-test-cpu)
        endforeach()
    endif()
endforeach()
