/* The families behind add_model_cases. */
#ifndef LS_TESTS_CASES_MODEL_H
#define LS_TESTS_CASES_MODEL_H

#include "tests/ops/cases.h"
#include "tests/ops/inputs.h"
#include "tests/ops/twins.h"

void add_function_cases(void);
void add_place_cases(void);
void add_reduce_cases(void);
void add_sort_cases(void);
void add_linear_cases(void);
void add_recurrence_cases(void);
void add_routing_cases(void);

#endif
