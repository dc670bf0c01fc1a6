# From LOCKSTEP_CUDA_ARCHITECTURES to the GPU code that is compiled. See docs/guide/install.md.

set(lockstep_hopper_flag -gencode=arch=compute_90a,code=sm_90a)
# The earliest PTX with PDL, so that it serves every card after Hopper, whichever toolkit made it.
set(lockstep_ptx_flag -gencode=arch=compute_90,code=compute_90)

# This machine's compute capabilities, without the point.
function(lockstep_native_architectures result)
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE lines RESULT_VARIABLE failed ERROR_QUIET TIMEOUT 30)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${lines}")
    list(FILTER found EXCLUDE REGEX "^([0-6]\\..|7\\.[0-4])$")
    list(TRANSFORM found REPLACE "\\." "")
    if((failed OR NOT found) AND LOCKSTEP_CUDA_WITHOUT_GPU)
        set(found ${LOCKSTEP_CUDA_WITHOUT_GPU})
        message(NOTICE "nvidia-smi shows no GPU of compute capability 7.5 or later: building for ${found}. "
                       "LOCKSTEP_CUDA_ARCHITECTURES names others.")
    elseif(failed OR NOT found)
        set(found all)
        message(NOTICE "nvidia-smi shows no GPU of compute capability 7.5 or later: building for every card, which "
                       "takes several times as long as for one. LOCKSTEP_CUDA_ARCHITECTURES names fewer.")
    endif()
    set(${result} ${found} PARENT_SCOPE)
endfunction()

# The code that serves a capability. A binary runs on the later minor versions of its major one, but for Orin's 8.7,
# which CUDA leaves out of that promise. From 8.6 an SM has twice the FP32 units, and sm_80 code does not use them all.
function(lockstep_code_for capability toolkit result)
    if(capability MATCHES "^(75|80|87|90|ptx)$")
        set(code ${capability})
    elseif(capability MATCHES "^8[689]$")
        set(code 86)
    elseif(NOT capability MATCHES "^[1-9][0-9][0-9]$")
        message(FATAL_ERROR "LOCKSTEP_CUDA_ARCHITECTURES: \"${capability}\" is not native, all, ptx, or a compute "
                            "capability from 75 up, written as in 86,90")
    elseif(capability MATCHES "^(10|12)" AND toolkit VERSION_GREATER_EQUAL 12.8)
        set(code ${CMAKE_MATCH_1}0)
    elseif(capability MATCHES "^11" AND toolkit VERSION_GREATER_EQUAL 13.0)
        set(code 110)
    else()
        message(NOTICE "With CUDA ${toolkit}, compute capability ${capability} gets PTX, which the driver compiles "
                       "on first use.")
        set(code ptx)
    endif()
    set(${result} ${code} PARENT_SCOPE)
endfunction()

# Gives nvcc's flags, and an initialiser of struct ls_code for each.
function(lockstep_choose_code wanted toolkit pairs_result flags_result)
    if(wanted STREQUAL "native" OR wanted STREQUAL "")
        lockstep_native_architectures(wanted)
    endif()
    string(REGEX REPLACE "[, ]+" ";" wanted "${wanted}")
    if(wanted STREQUAL "all")
        set(wanted 75 80 86 90 100 120 ptx)
        if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
            list(APPEND wanted 87 110) # Jetson's
        endif()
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
        lockstep_code_for("${capability}" ${toolkit} code)
        if(code STREQUAL "ptx")
            list(APPEND pairs "{90,LS_PTX}")
            list(APPEND flags ${lockstep_ptx_flag})
            continue()
        endif()
        set(name ${code})
        if(code GREATER_EQUAL 100 AND toolkit VERSION_GREATER_EQUAL 12.9)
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
