/* Faults that a backend could have, planted in a loaded device's vtables to show that the scenarios notice. */
#ifndef LS_TESTS_FAULTS_H
#define LS_TESTS_FAULTS_H

#include <stdbool.h>

/* NULL past the last. */
const char *fault_name(int index);

/* Affects the backends and buffers made from then on. False for an unknown name. */
bool plant_fault(void *device, const char *name);

#endif
