/* For each check, a fault that a backend could have and that the check must catch. It is planted in the vtables of the
 * loaded plugin, so the checks run as they always do and know nothing of it. */
#ifndef LS_TESTS_OPS_FAULTS_H
#define LS_TESTS_OPS_FAULTS_H

#include "tests/ops/suite/report.h"

#include <ggml-backend.h>

/* Other backends of the device still compute correctly. CHECK_COUNT plants nothing. A process can plant one fault. */
void plant_fault_for(enum check check, ggml_backend_t backend);

#endif
