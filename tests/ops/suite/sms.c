#include "tests/ops/suite/sms.h"

#include "backend/driver.h"
#include "tests/common/util.h"

#include <stdlib.h>

enum { MOST_SMS = 512 };

void set_sms(void *device, const char *count) {
    struct ls_device *own = ((struct gg_device *)device)->context;
    if (!own || &own->handle != device) {
        die("--processors needs a device of the plugin that was built with this program");
    }
    char *end = NULL;
    const long sms = strtol(count, &end, 10);
    if (*end || sms < 1 || sms > MOST_SMS) {
        die("--processors takes a number from 1 to %d", MOST_SMS);
    }
    own->target.sm_count = (int)sms;
}
