/* The host's backend object, which is one ordered stream of work on a device, and its events. */
#ifndef LS_BACKEND_STREAM_H
#define LS_BACKEND_STREAM_H

#include "backend/driver.h"

/* These are rows of the device's vtable. */
struct gg_backend *ls_open_stream(struct gg_device *handle, const char *params);
struct gg_event *ls_new_event(struct gg_device *handle);
void ls_free_event(struct gg_device *handle, struct gg_event *event);
void ls_await_event(struct gg_device *handle, struct gg_event *event);

/* The host calls this before each graph. The threads compute on the CPU, or feed a GPU. LOCKSTEP_THREADS wins. */
void ls_set_threads(struct gg_backend *backend, int threads);

/* The device of the first backend that this thread has opened since it last called this, or last closed one. */
struct ls_device *ls_take_first_card(void);

/* How many backends the host has started so far. */
int ls_streams_opened(void);

#endif
