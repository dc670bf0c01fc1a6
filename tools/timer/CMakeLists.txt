add_executable(lockstep-timer main.c drafts.c peer.c steps.c)
target_link_libraries(lockstep-timer PRIVATE lockstep-cli)
