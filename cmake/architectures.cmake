# From LOCKSTEP_CUDA_ARCHITECTURES to the GPU code that is compiled. See docs/reference/support.md.

set(lockstep_hopper_flag -gencode=arch=compute_90a,code=sm_90a)

# This machine's compute capabilities, without the point. With no GPU that Lockstep can use, 90.
function(lockstep_native_architectures result)
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE lines RESULT_VARIABLE failed ERROR_QUIET TIMEOUT 30)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${lines}")
    list(FILTER found EXCLUDE REGEX "^([0-6]\\..|7\\.[0-4])$")
    list(TRANSFORM found REPLACE "\\." "")
    if(failed OR NOT found)
        message(NOTICE "nvidia-smi shows no GPU of compute capability 7.5 or later: building for 9.0. "
                       "LOCKSTEP_CUDA_ARCHITECTURES names others.")
        set(found 90)
    endif()
    set(${result} ${found} PARENT_SCOPE)
endfunction()

# The code that serves a capability. A binary runs on the later minor versions of its major one, so one is enough for
# each major version, but for Jetson's 8.7, which CUDA leaves out of that promise.
function(lockstep_code_for capability result)
    if(capability MATCHES "^(75|87|90)$")
        set(${result} ${capability} PARENT_SCOPE)
    elseif(capability MATCHES "^(8|1[0-9])[0-9]$")
        set(${result} ${CMAKE_MATCH_1}0 PARENT_SCOPE)
    else()
        message(FATAL_ERROR "LOCKSTEP_CUDA_ARCHITECTURES: \"${capability}\" is not native, all, or a compute "
                            "capability from 75 up, written as in 86,90")
    endif()
endfunction()

# Gives nvcc's flags, and an initialiser of struct ls_code for each.
function(lockstep_choose_code wanted toolkit pairs_result flags_result)
    string(REGEX REPLACE "[, ]+" ";" wanted "${wanted}")
    if(wanted STREQUAL "all")
        set(wanted 75 80 90 100 120)
    elseif(wanted STREQUAL "native" OR wanted STREQUAL "")
        lockstep_native_architectures(wanted)
    endif()
    # For tests: an older architecture's instructions, assembled for Hopper.
    if(wanted MATCHES "^(75|80)-on-90$")
        set(${pairs_result} "{${CMAKE_MATCH_1},90}" PARENT_SCOPE)
        set(${flags_result} -gencode=arch=compute_${CMAKE_MATCH_1},code=sm_90 PARENT_SCOPE)
        return()
    endif()
    set(pairs "")
    set(flags "")
    foreach(capability IN LISTS wanted)
        lockstep_code_for("${capability}" code)
        set(name ${code})
        if(code GREATER_EQUAL 100 AND toolkit VERSION_LESS 12.8)
            message(FATAL_ERROR "Compute capability ${capability} needs CUDA 12.8 or later, and this is ${toolkit}. "
                                "Leave it out of LOCKSTEP_CUDA_ARCHITECTURES.")
        elseif(code GREATER_EQUAL 100 AND toolkit VERSION_GREATER_EQUAL 12.9)
            set(name ${code}f) # for the whole family
        elseif(code EQUAL 90)
            set(name 90a) # with wgmma
        endif()
        list(APPEND pairs "{${code},${code}}")
        list(APPEND flags -gencode=arch=compute_${name},code=sm_${name})
    endforeach()
    list(REMOVE_DUPLICATES pairs)
    list(REMOVE_DUPLICATES flags)
    set(${pairs_result} "${pairs}" PARENT_SCOPE)
    set(${flags_result} "${flags}" PARENT_SCOPE)
endfunction()
