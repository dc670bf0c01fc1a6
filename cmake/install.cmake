# cmake --install, and the archive that cpack makes of the same files.

include(GNUInstallDirs)
# A folder of its own: a llama.cpp in the same prefix must not come across the plugin among its backends.
set(plugin_folder ${CMAKE_INSTALL_LIBDIR}/lockstep)
install(TARGETS ggml-lockstep DESTINATION ${plugin_folder})
install(FILES include/lockstep.h TYPE INCLUDE)
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
install(DIRECTORY docs TYPE DOC PATTERN *.in EXCLUDE)

# A library that is linked in asks for its licence to go wherever its code does.
function(install_licence name library debian_package)
    if(NOT LOCKSTEP_${name} MATCHES "\\.a$")
        return()
    endif()
    find_file(LOCKSTEP_${name}_LICENSE NAMES copyright COPYING LICENSE.txt PATHS ${LOCKSTEP_${name}_INCLUDE}/../share
              PATH_SUFFIXES doc/${debian_package} licenses/${library} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
    if(LOCKSTEP_${name}_LICENSE)
        install(FILES ${LOCKSTEP_${name}_LICENSE} TYPE DOC RENAME LICENSE.${library})
    else()
        message(STATUS "The licence of ${library} was not found. Before you pass on an archive, name it with "
                       "-DLOCKSTEP_${name}_LICENSE=FILE.")
    endif()
endfunction()

if(LOCKSTEP_COMMAND)
    # The command finds the plugin from its own place, so the tree can be moved.
    file(RELATIVE_PATH to_plugin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/lockstep)
    target_compile_definitions(lockstep-cli PRIVATE LS_INSTALLED_PLUGIN="${to_plugin}")
    configure_file(docs/reference/lockstep.1.in lockstep.1 @ONLY)
    install(TARGETS lockstep)
    install(FILES ${PROJECT_BINARY_DIR}/lockstep.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
    install_licence(JSON_C json-c libjson-c-dev)
    install_licence(CRYPTO openssl libssl-dev)
endif()

set(CPACK_GENERATOR TGZ)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CHECKSUM SHA256)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PACKAGE_FILE_NAME lockstep-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
if(NOT LOCKSTEP_CUDA OR NOT CMAKE_CUDA_COMPILER)
    string(APPEND CPACK_PACKAGE_FILE_NAME -reference)
endif()
include(CPack)
