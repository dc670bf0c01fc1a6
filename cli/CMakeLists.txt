# The lockstep command. Its parts are a library, which the tools and some tests use too.

# Finds a library among the system's, or else where tools/toolkit/setup/build.py installs it. The static one is taken
# where there is one, so that the command needs only the C library.
function(link_dependency name header library)
    set(local ${PROJECT_SOURCE_DIR}/.local/libraries)
    if(CMAKE_CROSSCOMPILING)
        unset(local)
    endif()
    find_path(LOCKSTEP_${name}_INCLUDE ${header} PATHS ${local} PATH_SUFFIXES include)
    get_filename_component(prefix "${LOCKSTEP_${name}_INCLUDE}" DIRECTORY)
    if(LOCKSTEP_${name}_INCLUDE)
        find_library(LOCKSTEP_${name} NAMES lib${library}.a ${library} NAMES_PER_DIR HINTS ${prefix}
                     PATH_SUFFIXES lib64 lib)
    endif()
    if(NOT LOCKSTEP_${name}_INCLUDE OR NOT LOCKSTEP_${name})
        message(FATAL_ERROR "The lockstep command needs json-c and OpenSSL's libcrypto, and lib${library} was not "
                "found with its headers. Install these packages, and try again:\n"
                "  Debian, Ubuntu: libjson-c-dev libssl-dev\n"
                "  Fedora: json-c-devel openssl-devel\n"
                "  conda-forge: json-c libopenssl-static (set CMAKE_PREFIX_PATH to their prefix)\n"
                "tools/quickstart installs the last for you, without root. "
                "To build the plugin alone, give cmake -DLOCKSTEP_COMMAND=OFF.")
    endif()
    target_include_directories(lockstep-cli SYSTEM PUBLIC ${LOCKSTEP_${name}_INCLUDE})
    target_link_libraries(lockstep-cli PUBLIC ${LOCKSTEP_${name}})
endfunction()

file(GLOB cli CONFIGURE_DEPENDS */*.c ${PROJECT_SOURCE_DIR}/compat/llama/*.c)
add_library(lockstep-cli STATIC ${cli})
link_dependency(JSON_C json-c/json.h json-c)
link_dependency(CRYPTO openssl/sha.h crypto)
target_link_libraries(lockstep-cli PUBLIC lockstep-env ${CMAKE_DL_LIBS} m)

add_executable(lockstep main.c)
target_link_libraries(lockstep PRIVATE lockstep-cli)
