/* Hosts reuse and move the numbers of an op's parameters. This has the host build a node of each op that takes any,
 * with arguments that all differ, and sees where they land. */
#ifndef LS_COMPAT_GGML_PARAM_CHECK_H
#define LS_COMPAT_GGML_PARAM_CHECK_H

#include "compat/ggml/abi.h"

/* Warns of each op whose sources or parameters are not where the planners read them. */
void ls_check_params(void);

/* Whether the check has put the node's op in doubt, or a parameter that the node sets. */
bool ls_has_doubtful_params(const struct gg_tensor *node);

#endif
