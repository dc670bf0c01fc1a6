# The program that writes the page of knobs, and those that tools/accuracy and tools/bench run models with.
add_executable(lockstep-knob-page knob_page.c)
target_link_libraries(lockstep-knob-page PRIVATE lockstep-cli)

add_executable(lockstep-logits logits.c)
target_link_libraries(lockstep-logits PRIVATE lockstep-cli)

add_executable(lockstep-timer timer/main.c timer/drafts.c timer/encoding.c timer/peer.c timer/steps.c)
target_link_libraries(lockstep-timer PRIVATE lockstep-cli)
