/* Lets a test read and write the tables of the host's objects by name, as the plugin does. */
#ifndef LS_TESTS_PLUGIN_TABLES_H
#define LS_TESTS_PLUGIN_TABLES_H

#include "compat/ggml/layouts.h"

/* Comes before any call of compat/ggml/layouts.h. */
void measure_tables(void);

#endif
