add_library(
    lockstep-cli STATIC
    ${PROJECT_SOURCE_DIR}/compat/llama_abi.c
    cli/caveats.c
    cli/chain.c
    cli/graph.c
    cli/host.c
    cli/lines.c
    cli/locate.c
    cli/logprob.c
    cli/model.c
    cli/options.c
    cli/placement.c
    cli/probe.c
    cli/report.c
    cli/request.c
    cli/run.c
    cli/schedule.c
    cli/score.c
    cli/session.c
    cli/tool.c
    cli/trace.c
    cli/util.c)
target_link_libraries(lockstep-cli PUBLIC lockstep-env ${CMAKE_DL_LIBS} m)

add_executable(lockstep cli/main.c)
target_link_libraries(lockstep PRIVATE lockstep-cli)
