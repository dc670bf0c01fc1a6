# The C test programs. They use the host's public headers and load the plugin by path, as a host does.
# libggml itself stays out: its registry would start every backend of the host, Vulkan included.
foreach(part base cpu)
    find_library(LOCKSTEP_GGML_${part} ggml-${part} PATHS ${LOCKSTEP_TEST_HOST} PATH_SUFFIXES lib lib64 bin
                 NO_DEFAULT_PATH REQUIRED)
endforeach()

add_library(lockstep-test-common STATIC common/host.c common/tables.c common/util.c ../compat/ggml/layouts.c)
target_include_directories(lockstep-test-common SYSTEM PUBLIC ${LOCKSTEP_TEST_HOST}/include)
target_link_libraries(lockstep-test-common PUBLIC ${LOCKSTEP_GGML_base} ${LOCKSTEP_GGML_cpu} Threads::Threads
                      ${CMAKE_DL_LIBS} m)

file(GLOB cases CONFIGURE_DEPENDS ops/cases/*.c)
add_library(lockstep-test-cases STATIC ${cases} ops/suite/problem.c ops/suite/inputs.c ops/suite/formats.c ops/suite/fork.c ops/suite/twins.c
            ops/suite/placement.c)
target_link_libraries(lockstep-test-cases PUBLIC lockstep-test-common)

file(GLOB oracles CONFIGURE_DEPENDS ops/oracle/*.c)
add_library(lockstep-test-checks STATIC ${oracles} ops/faults/faults.c ops/suite/check.c ops/suite/report.c)
target_link_libraries(lockstep-test-checks PUBLIC lockstep-test-cases)

add_executable(lockstep-ops ops/suite/main.c ops/suite/cublas.c ops/suite/golden.c ops/suite/perf.c ops/suite/sms.c)
target_link_libraries(lockstep-ops PRIVATE lockstep-test-checks)
set_target_properties(lockstep-ops PROPERTIES ENABLE_EXPORTS ON) # the type functions of ops/suite/fork.c

add_executable(lockstep-support ops/suite/support.c)
target_link_libraries(lockstep-support PRIVATE lockstep-test-cases)
set_target_properties(lockstep-support PROPERTIES ENABLE_EXPORTS ON)

add_executable(lockstep-graphs ops/graphs/main.c ops/graphs/growth.c ops/graphs/recipes.c ops/graphs/judge.c)
target_link_libraries(lockstep-graphs PRIVATE lockstep-test-checks)
target_link_options(lockstep-graphs PRIVATE LINKER:--wrap=oracle_check) # see ops/graphs/judge.c

add_library(lockstep-definition SHARED ops/bounds/definition.c ../kernels/cpu/unpack.c)
target_link_libraries(lockstep-definition PRIVATE m)
add_executable(lockstep-bounds ops/bounds/main.c ops/bounds/activations.c ops/bounds/weights.c
               ../compat/ggml/codebooks.c ../compat/ggml/host.c)
target_link_libraries(lockstep-bounds PRIVATE lockstep-definition lockstep-test-cases)
set_target_properties(lockstep-bounds PROPERTIES ENABLE_EXPORTS ON)

add_executable(lockstep-score-bounds ops/score_bounds.c)
target_link_libraries(lockstep-score-bounds PRIVATE lockstep-test-common)

file(GLOB scenarios CONFIGURE_DEPENDS backend/scenarios/*.c)
list(FILTER scenarios EXCLUDE REGEX "/context\.c$")
add_executable(lockstep-scenarios ${scenarios})
target_link_libraries(lockstep-scenarios PRIVATE lockstep-test-cases)

add_executable(lockstep-tiles compat/tiles/main.c compat/tiles/audit.c compat/tiles/audit_matmul.c compat/tiles/sweep.c compat/tiles/suite.c
               compat/tiles/audit_online.c ../compat/tiles/online.c
               ../compat/tiles/attention.c ../compat/tiles/gemv.c ../compat/tiles/matmul.c ../compat/tiles/prefill.c)
target_link_libraries(lockstep-tiles PRIVATE lockstep-test-cases)

file(GLOB planning CONFIGURE_DEPENDS ../backend/tuning/*.c ../compat/tiles/*.c)
add_executable(lockstep-cards compat/cards.c ../backend/self_check.c ${planning})
target_link_libraries(lockstep-cards PRIVATE lockstep-env lockstep-test-common)

# This one is a whole host, so it does take libggml, and turns Vulkan off. It exports posix_memalign.
foreach(library llama ggml)
    find_library(LOCKSTEP_HOST_${library} ${library} PATHS ${LOCKSTEP_TEST_HOST} PATH_SUFFIXES lib lib64 bin
                 NO_DEFAULT_PATH)
endforeach()
if(LOCKSTEP_HOST_llama AND LOCKSTEP_HOST_ggml) # the other programs run on ggml alone
    add_executable(lockstep-context backend/scenarios/context.c)
    target_link_libraries(lockstep-context PRIVATE lockstep-test-common ${LOCKSTEP_HOST_llama} ${LOCKSTEP_HOST_ggml})
    set_target_properties(lockstep-context PROPERTIES ENABLE_EXPORTS ON)
endif()

# These are made of the command's parts.
if(LOCKSTEP_COMMAND)
    add_executable(lockstep-history cli/history.c)
    add_executable(lockstep-cycles cli/cycles.c)
    add_executable(lockstep-placements cli/placements.c)
    foreach(program history cycles placements)
        target_link_libraries(lockstep-${program} PRIVATE lockstep-cli)
    endforeach()
endif()

# Libraries that a test loads.
add_library(lockstep-later-host SHARED compat/hosts/later_host.c)
target_link_libraries(lockstep-later-host PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(lockstep-later-host PROPERTIES NO_SONAME ON) # so that a test links it by its path

add_library(lockstep-mock-cublas MODULE tools/mock_cublas.c)
target_include_directories(lockstep-mock-cublas SYSTEM PRIVATE ${LOCKSTEP_TEST_HOST}/include)
target_link_libraries(lockstep-mock-cublas PRIVATE ${LOCKSTEP_GGML_base})

add_library(lockstep-lazy-card MODULE backend/lazy_card.c)
target_link_libraries(lockstep-lazy-card PRIVATE ${CMAKE_DL_LIBS})

add_library(lockstep-mock-timings MODULE cli/mock_timings.c)
target_link_libraries(lockstep-mock-timings PRIVATE ${CMAKE_DL_LIBS})

add_library(lockstep-mock-peer MODULE tools/mock_peer.c)
target_link_libraries(lockstep-mock-peer PRIVATE ${CMAKE_DL_LIBS})

add_library(lockstep-rpc-client MODULE compat/hosts/rpc_client.c)
target_link_libraries(lockstep-rpc-client PRIVATE ${CMAKE_DL_LIBS})

add_library(lockstep-whole-log MODULE compat/hosts/whole_log.c)
target_link_libraries(lockstep-whole-log PRIVATE ${CMAKE_DL_LIBS})

if(TARGET cuda-kernels)
    foreach(program selection integrated)
        add_executable(lockstep-${program} backend/${program}.c ../backend/cuda/staging.c ../backend/cuda/pages.c
                       ../backend/host_memory.c ../compat/tiles/cards.c)
        target_compile_definitions(lockstep-${program} PRIVATE "LS_CODES={87,87},{120,120}")
        target_link_libraries(lockstep-${program} PRIVATE cuda-kernels lockstep-env CUDA::cudart_static m)
        target_link_options(lockstep-${program} PRIVATE LINKER:--wrap=cudaSetDevice)
        set_target_properties(lockstep-${program} PROPERTIES CUDA_ARCHITECTURES OFF LINKER_LANGUAGE C)
    endforeach()
    foreach(call GetDeviceCount GetDeviceProperties GetDeviceProperties_v2 InitDevice MemGetInfo)
        target_link_options(lockstep-integrated PRIVATE LINKER:--wrap=cuda${call})
    endforeach()

    add_executable(lockstep-launches compat/launches/main.c compat/launches/runtime.c)
    target_link_libraries(lockstep-launches PRIVATE cuda-kernels lockstep-test-cases CUDA::cudart_static)
    set_target_properties(lockstep-launches PROPERTIES CUDA_ARCHITECTURES OFF LINKER_LANGUAGE C ENABLE_EXPORTS ON)
    foreach(call __cudaRegisterFunction cudaLaunchKernelExC cudaGetDevice cudaDeviceGetAttribute cudaFuncGetAttributes
            cudaFuncSetAttribute cudaGetDriverEntryPoint cudaGetDriverEntryPointByVersion)
        target_link_options(lockstep-launches PRIVATE LINKER:--wrap=${call})
    endforeach()
endif()

add_subdirectory(ops/cpu)
