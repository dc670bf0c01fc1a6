#include "backend/host_memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

size_t ls_physical_memory(void) {
    return (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

size_t ls_available_memory(size_t otherwise) {
    static const char key[] = "MemAvailable:";
    char line[128];
    size_t available = otherwise;
    FILE *file = fopen("/proc/meminfo", "re");
    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) == 0) {
            available = (size_t)strtoull(line + strlen(key), NULL, 10) << 10;
        }
    }
    if (file) {
        fclose(file);
    }
    return available;
}
