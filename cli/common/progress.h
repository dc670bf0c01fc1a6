/* The progress of long work, shown on stderr. */
#ifndef LS_CLI_PROGRESS_H
#define LS_CLI_PROGRESS_H

/* Reads a monotonic clock. */
double seconds_now(void);

/* On a terminal this rewrites one line. Elsewhere it prints a line every few seconds. */
void progress(const char *stage, int done, int total);
void progress_clear(void);

#endif
