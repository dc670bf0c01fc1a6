# Builds the host code with GCC's sanitizers, as small and as soon as will do:
#   cmake -B build-asan -DCMAKE_PROJECT_INCLUDE=cmake/sanitizers.cmake -DLOCKSTEP_SANITIZERS=address,undefined

set(LOCKSTEP_SANITIZERS address,undefined CACHE STRING "The value of -fsanitize")
set(LOCKSTEP_CUDA OFF CACHE BOOL "The CUDA runtime does not start under the sanitizers" FORCE)
set(CMAKE_BUILD_TYPE Sanitized CACHE STRING "Build type" FORCE)
add_compile_options(-O1 -g1 -fno-omit-frame-pointer -fsanitize=${LOCKSTEP_SANITIZERS} -fno-sanitize-recover=all)
add_link_options(-fsanitize=${LOCKSTEP_SANITIZERS})

# Only the baseline instruction set is built, so the sanitizers do not see the intrinsics of the others.
set(CMAKE_SYSTEM_PROCESSOR baseline)
add_compile_definitions(LS_BASELINE_ONLY)
