#include "tests/common/tables.h"

#include "compat/ggml/host.h"
#include "tests/common/util.h"

#include <ggml-backend.h>

struct ls_host ls_host;

void measure_tables(void) {
    typedef void *accessor(void *);
    ls_host = (struct ls_host){.type_of_buffer = (accessor *)ggml_backend_buffer_get_type,
                               .device_of_type = (accessor *)ggml_backend_buft_get_device,
                               .device_of_backend = (accessor *)ggml_backend_get_device,
                               .registry_of_device = (accessor *)ggml_backend_dev_backend_reg,
                               .name_of_tensor = (accessor *)ggml_get_name};
    const char *difference = ls_measure_layouts();
    if (difference) {
        die("the host is unknown: %s", difference);
    }
}
