/* What the Lockstep plugin offers beyond ggml's backend interface.
 *
 * The library exports only ggml_backend_init. Ask its registry for each function by the name of its type, less "_t":
 *
 *     ggml_backend_reg_t registry = ggml_backend_reg_by_name(LOCKSTEP_REGISTRY);
 *     lockstep_device_family_t family = LOCKSTEP_FUNCTION(registry, lockstep_device_family);
 *
 * Another backend's registry gives NULL. Any thread may call these, and the strings last as long as the process. */
#ifndef LOCKSTEP_H
#define LOCKSTEP_H

#ifdef __cplusplus
extern "C" {
#endif

#define LOCKSTEP_REGISTRY "Lockstep"

/* Needs ggml-backend.h. */
#define LOCKSTEP_FUNCTION(registry, name) ((name##_t)ggml_backend_reg_get_proc_address(registry, #name))

struct ggml_backend_device;

/* The version of the arithmetic. It rises whenever any op's result changes. */
typedef int (*lockstep_numerics_version_t)(void);

/* The reference device, which runs on the CPU. Beside GPUs it is not listed, and gives the first one's bits. */
typedef struct ggml_backend_device *(*lockstep_reference_device_t)(void);

/* The arithmetic family of one of the plugin's devices: "hopper", "ampere" or "turing". Devices of one family give
 * the same bits. It is "unknown" if the device cannot start. */
typedef const char *(*lockstep_device_family_t)(struct ggml_backend_device *device);

/* What the check of that device's arithmetic found, in words. */
typedef const char *(*lockstep_device_self_check_t)(struct ggml_backend_device *device);

/* A count that rises with each backend that is started on the plugin. If making a context has not raised it, the
 * context does not use the plugin. */
typedef int (*lockstep_backends_opened_t)(void);

#ifdef __cplusplus
}
#endif

#endif
