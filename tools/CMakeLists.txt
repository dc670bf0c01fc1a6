file(GLOB cli CONFIGURE_DEPENDS cli/*.c ${PROJECT_SOURCE_DIR}/compat/llama_*.c)
list(FILTER cli EXCLUDE REGEX "/(main|fingerprint|generation|receipt_read|receipt_write|record|text|verify)\\.c$")
add_library(lockstep-cli STATIC ${cli})
target_link_libraries(lockstep-cli PUBLIC lockstep-env ${CMAKE_DL_LIBS} m)

# The static library is taken where there is one, so that the command needs only the C library.
find_path(LOCKSTEP_JANSSON_INCLUDE jansson.h)
find_library(LOCKSTEP_JANSSON NAMES libjansson.a jansson)
if(LOCKSTEP_JANSSON_INCLUDE AND LOCKSTEP_JANSSON)
    target_sources(lockstep-cli PRIVATE cli/fingerprint.c cli/generation.c cli/receipt_read.c cli/receipt_write.c
                   cli/record.c cli/text.c cli/verify.c)
    target_include_directories(lockstep-cli SYSTEM PRIVATE ${LOCKSTEP_JANSSON_INCLUDE})
    target_compile_definitions(lockstep-cli PUBLIC LS_WITH_RECEIPTS)
    target_link_libraries(lockstep-cli PUBLIC ${LOCKSTEP_JANSSON})
else()
    message(NOTICE "Jansson was not found: building without `lockstep record` and `lockstep verify`. "
                   "For them, install libjansson-dev (jansson-devel) and run cmake again.")
endif()

add_executable(lockstep cli/main.c)
target_link_libraries(lockstep PRIVATE lockstep-cli)

add_executable(lockstep-knob-page knob_page.c)
target_link_libraries(lockstep-knob-page PRIVATE lockstep-cli)
