#include "backend/deferral.h"

#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* A device defers for one queue at a time. The event lasts as long as the process. */
bool ls_defer(struct ls_device *device, void *queue) {
    const struct ls_driver *driver = device->driver;
    if (!driver->new_event) {
        return false;
    }
    pthread_mutex_lock(&lock);
    if (!device->deferred.event) {
        device->deferred.event = driver->new_event(device);
    }
    const bool defers = device->deferred.event && (!device->deferred.queue || device->deferred.queue == queue) &&
                        !driver->signal(device, queue, device->deferred.event);
    if (defers) {
        device->deferred.queue = queue;
    }
    pthread_mutex_unlock(&lock);
    return defers;
}

void ls_finish_deferred(struct ls_device *device, const void *next) {
    if (!device->deferred.queue || device->deferred.queue == next) {
        return;
    }
    pthread_mutex_lock(&lock);
    /* Work that has failed has faulted its GPU, whose next call says so. */
    (void)device->driver->await(device, NULL, device->deferred.event);
    device->deferred.queue = NULL;
    pthread_mutex_unlock(&lock);
}
