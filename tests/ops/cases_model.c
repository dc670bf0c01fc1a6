/* The ops of routers, samplers and recurrent layers. */
#include "tests/ops/cases_model.h"

void add_model_cases(void) {
    add_function_cases();
    add_place_cases();
    add_reduce_cases();
    add_sort_cases();
    add_linear_cases();
    add_recurrence_cases();
    add_routing_cases();
}
