/* Stands in for the CUDA runtime under the kernels' launchers, and notes which kernels they launch. */
#ifndef LS_TESTS_LAUNCHES_RUNTIME_H
#define LS_TESTS_LAUNCHES_RUNTIME_H

#include <stdint.h>

enum { MOST_KERNELS = 1024 };

/* The build's kernels are numbered from 0. A name is as the compiler mangled it. */
int kernel_count(void);
const char *kernel_name(int kernel);

/* The program defines this. It is called in place of each launch. */
void note_launch(int kernel, int64_t threads);

#endif
