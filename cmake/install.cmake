# cmake --install, the archive that cpack makes of the same files, and the native part of the wheel (SKBUILD).

include(GNUInstallDirs)
# A folder of its own: a llama.cpp in the same prefix must not come across the plugin among its backends.
set(plugin_folder ${CMAKE_INSTALL_LIBDIR}/lockstep)
install(TARGETS ggml-lockstep DESTINATION ${plugin_folder})
if(SKBUILD)
    set(licence_folder ${SKBUILD_METADATA_DIR}/licenses)
else()
    set(licence_folder ${CMAKE_INSTALL_DOCDIR})
    install(FILES include/lockstep.h TYPE INCLUDE)
    install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
    install(DIRECTORY docs TYPE DOC PATTERN *.in EXCLUDE)
endif()

# A library that is linked in asks for its licence to go wherever its code does. The other arguments are the folders
# in which it may be.
function(install_licence name library)
    find_file(LOCKSTEP_${name}_LICENSE NAMES copyright COPYING LICENSE.txt License.txt EULA.txt PATHS ${ARGN}
              NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
    if(LOCKSTEP_${name}_LICENSE)
        get_filename_component(licence ${LOCKSTEP_${name}_LICENSE} REALPATH)
        install(FILES ${licence} DESTINATION ${licence_folder} RENAME LICENSE.${library})
    else()
        message(STATUS "The licence of ${library} was not found. Before you pass on an archive or a wheel, name it "
                       "with -DLOCKSTEP_${name}_LICENSE=FILE.")
    endif()
endfunction()

function(install_licence_if_static name library debian_package conda_package)
    if(NOT LOCKSTEP_${name} MATCHES "\\.a$")
        return()
    endif()
    get_filename_component(prefix ${LOCKSTEP_${name}_INCLUDE} DIRECTORY)
    set(folders ${prefix}/share/doc/${debian_package} ${prefix}/share/licenses/${library})
    # conda leaves a licence in its cache of packages.
    file(GLOB records ${prefix}/conda-meta/${conda_package}-[0-9]*.json)
    foreach(record IN LISTS records)
        file(READ ${record} text)
        if(text MATCHES "\"extracted_package_dir\": *\"([^\"]+)\"")
            list(APPEND folders ${CMAKE_MATCH_1}/info/licenses)
        endif()
    endforeach()
    install_licence(${name} ${library} ${folders})
endfunction()

if(TARGET cuda-kernels)
    get_filename_component(toolkit ${CUDAToolkit_BIN_DIR} DIRECTORY)
    file(GLOB folders /usr/share/doc/cuda-cudart-dev-* ${toolkit}/*/nvidia_cuda_runtime-*/licenses)
    install_licence(CUDA cuda-runtime ${toolkit} ${folders})
elseif(SKBUILD)
    # pip shows a build's output only if it fails.
    find_program(LOCKSTEP_NVIDIA_SMI nvidia-smi)
    if(LOCKSTEP_CUDA AND LOCKSTEP_NVIDIA_SMI)
        message(FATAL_ERROR "This machine has NVIDIA's driver, but no working nvcc was found, so Lockstep could not "
                "use the GPU. Install the CUDA toolkit 12.4 or later, and put its bin on PATH. For the "
                "reference device alone, which uses the CPU, set CMAKE_ARGS=-DLOCKSTEP_CUDA=OFF.")
    endif()
    # For python/lockstep_llama/installation.py, which warns where such a wheel meets a GPU.
    file(WRITE ${PROJECT_BINARY_DIR}/without-cuda "")
    install(FILES ${PROJECT_BINARY_DIR}/without-cuda DESTINATION ${plugin_folder})
endif()

if(LOCKSTEP_COMMAND)
    # The command finds the plugin from its own place, so the tree can be moved.
    file(RELATIVE_PATH to_plugin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/lockstep)
    target_compile_definitions(lockstep-cli PRIVATE LS_INSTALLED_PLUGIN="${to_plugin}")
    install(TARGETS lockstep)
    if(NOT SKBUILD)
        configure_file(docs/reference/lockstep.1.in lockstep.1 @ONLY)
        install(FILES ${PROJECT_BINARY_DIR}/lockstep.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
    endif()
    install_licence_if_static(JSON_C json-c libjson-c-dev json-c)
    install_licence_if_static(CRYPTO openssl libssl-dev libopenssl-static)
    # Debian's notice only points to the text.
    if(LOCKSTEP_CRYPTO_LICENSE MATCHES "/copyright$")
        install(FILES /usr/share/common-licenses/Apache-2.0 DESTINATION ${licence_folder} OPTIONAL)
    endif()
endif()

set(CPACK_GENERATOR TGZ)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CHECKSUM SHA256)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PACKAGE_FILE_NAME lockstep-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
if(NOT TARGET cuda-kernels)
    string(APPEND CPACK_PACKAGE_FILE_NAME -reference)
endif()
include(CPack)
