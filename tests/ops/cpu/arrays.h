/* Seeded random numbers, and arrays that end at a page that cannot be read. */
#ifndef LS_TESTS_CPU_ARRAYS_H
#define LS_TESTS_CPU_ARRAYS_H

#include "kernels/cpu/runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_ARRAYS = 16 };

static uint64_t state = 1;
static struct ls_bytes arrays[MOST_ARRAYS];
static int array_count;

static inline uint32_t draw(void) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 32);
}

static inline float uniform(void) {
    return (float)(int32_t)draw() * 0x1p-31F;
}

static inline void *fenced(int64_t size) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t room = ls_round_up(size, page);
    char *start = mmap(NULL, (size_t)(room + page), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + room, (size_t)page, PROT_NONE)) {
        perror("cannot map an array");
        exit(2);
    }
    arrays[array_count++] = (struct ls_bytes){start, room + page};
    return memset(start + room - size, 0x7F, (size_t)size);
}

static inline void free_arrays(void) {
    for (; array_count; array_count--) {
        munmap((void *)arrays[array_count - 1].data, (size_t)arrays[array_count - 1].size);
    }
}

#endif
