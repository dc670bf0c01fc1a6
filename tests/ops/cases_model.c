/* The ops of routers, samplers and recurrent layers. */
#include "tests/ops/cases.h"

void add_model_cases(void) {}
