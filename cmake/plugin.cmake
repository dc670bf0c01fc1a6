# libggml-lockstep.so

file(GLOB host_code CONFIGURE_DEPENDS backend/*.c backend/cpu/*.c backend/tuning/*.c compat/ggml/*.c compat/tiles/*.c
     ops/*.c ops/fusion/*.c kernels/cpu/reference/*.c)
add_library(ggml-lockstep MODULE ${host_code} kernels/cpu/pool.c kernels/cpu/unpack.c)
target_link_libraries(ggml-lockstep PRIVATE lockstep-env Threads::Threads ${CMAKE_DL_LIBS} m)
# nodelete: buffers and the CUDA runtime's threads can outlive the host's dlclose.
target_link_options(ggml-lockstep PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--no-undefined LINKER:-z,nodelete
    LINKER:--as-needed)
set_target_properties(ggml-lockstep PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)

# The CPU's kernels are built once for each instruction set. Those in folders need vectors, which the baseline lacks.
file(GLOB cpu_kernels CONFIGURE_DEPENDS kernels/cpu/*.c)
file(GLOB vector_kernels CONFIGURE_DEPENDS kernels/cpu/*/*.c)
list(FILTER cpu_kernels EXCLUDE REGEX "/(pool|unpack)\\.c$")
list(FILTER vector_kernels EXCLUDE REGEX "/reference/[^/]*$")
function(add_cpu_kernels name vector_bytes)
    add_library(cpu-${name} OBJECT ${cpu_kernels})
    target_compile_definitions(cpu-${name} PRIVATE LS_SIMD=${name})
    target_compile_options(cpu-${name} PRIVATE -fopenmp-simd -fno-math-errno -fno-trapping-math ${ARGN})
    target_link_libraries(ggml-lockstep PRIVATE cpu-${name})
    if(vector_bytes)
        target_sources(cpu-${name} PRIVATE ${vector_kernels})
        target_compile_definitions(cpu-${name} PRIVATE LS_VECTOR_BYTES=${vector_bytes})
    endif()
    if(NOT name MATCHES "avx2|neon") # lint needs only one of the builds
        set_target_properties(cpu-${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    endif()
endfunction()

add_cpu_kernels(baseline 0)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_cpu_kernels(avx2 32 -mavx2 -mfma -mf16c)
    add_cpu_kernels(avx512 64 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
                    -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_cpu_kernels(neon 16 $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>) # that pass spills a GEMM's registers
endif()

include(cmake/numerics1.cmake)

if(NOT LOCKSTEP_CUDA)
    message(NOTICE "LOCKSTEP_CUDA is off: building with the reference device alone")
    return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
    message(NOTICE "No working nvcc was found: building with the reference device alone")
    unset(CMAKE_CUDA_COMPILER CACHE) # look again next time
    return()
endif()

enable_language(CUDA)
find_package(CUDAToolkit 12.4 REQUIRED)

include(cmake/architectures.cmake)
lockstep_choose_code("${LOCKSTEP_CUDA_ARCHITECTURES}" ${CUDAToolkit_VERSION} code_pairs code_flags)

# A file whose name ends in _sm90.cu is compiled for sm_90a alone.
file(GLOB cuda_kernels CONFIGURE_DEPENDS kernels/cuda/*/*.cu compat/tiles/*.cu)
file(GLOB hopper_kernels CONFIGURE_DEPENDS kernels/cuda/*/*_sm90.cu)
list(REMOVE_ITEM cuda_kernels ${hopper_kernels})
include(cmake/kernel_instances.cmake)
set_source_files_properties(${cuda_kernels} PROPERTIES COMPILE_OPTIONS "${code_flags}")
set_source_files_properties(${hopper_kernels} PROPERTIES COMPILE_OPTIONS ${lockstep_hopper_flag})
if(NOT lockstep_hopper_flag IN_LIST code_flags)
    set(hopper_kernels "")
endif()
add_library(cuda-kernels OBJECT ${hopper_kernels} ${cuda_kernels})
if(hopper_kernels)
    target_compile_definitions(cuda-kernels PRIVATE LS_WITH_HOPPER)
endif()
set_target_properties(cuda-kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
# CMake before 3.27 cannot spell 90a, and linking as CUDA would bring in the C++ library.
set_target_properties(cuda-kernels ggml-lockstep PROPERTIES CUDA_ARCHITECTURES OFF LINKER_LANGUAGE C)
target_compile_options(cuda-kernels PRIVATE
    -fmad=false
    -Xcompiler=-Wall,-Wextra,-fno-exceptions,-fno-rtti,-fno-threadsafe-statics
    $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror=all-warnings -Xcompiler=-Werror>)

file(GLOB cuda_host_code CONFIGURE_DEPENDS backend/cuda/*.c)
target_sources(ggml-lockstep PRIVATE ${cuda_host_code})
list(JOIN code_pairs "," code_pairs)
set_source_files_properties(backend/cuda/driver.c PROPERTIES COMPILE_DEFINITIONS "LS_CODES=${code_pairs}")
target_compile_definitions(ggml-lockstep PRIVATE LS_WITH_CUDA)
target_link_libraries(ggml-lockstep PRIVATE cuda-kernels CUDA::cudart_static)
