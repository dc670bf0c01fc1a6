#include "backend/lsx.h"
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
int lsx_on(void) {
    static int on = -1;
    return on < 0 ? on = !!getenv("LSX_HOST") : on;
}
void LSX(int mark) {
    static double at[10];
    static int steps;
    if (!lsx_on()) {
        return;
    }
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    at[mark] = (double)now.tv_sec * 1e6 + (double)now.tv_nsec * 1e-3;
    if (mark == 9) {
        if (++steps % 8 == 0 || at[9] - at[0] > 4000) {
            fprintf(stderr,
                    "llama %.0f lookup %.0f inputs %.0f digest %.0f send %.0f launch %.0f start %.0f gpu %.0f\n",
                    at[1] - at[0], at[2] - at[1], at[3] - at[2], at[4] - at[3], at[5] - at[4], at[6] - at[5],
                    at[7] - at[6], at[9] - at[7]);
        }
        clock_gettime(CLOCK_MONOTONIC, &now);
        at[0] = (double)now.tv_sec * 1e6 + (double)now.tv_nsec * 1e-3;
    }
}
