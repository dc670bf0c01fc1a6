# The program that writes the page of knobs, and the one that tools/bench times models with.
add_executable(lockstep-knob-page knob_page.c)
target_link_libraries(lockstep-knob-page PRIVATE lockstep-cli)

add_executable(lockstep-timer timer/main.c timer/drafts.c timer/peer.c timer/steps.c)
target_link_libraries(lockstep-timer PRIVATE lockstep-cli)
