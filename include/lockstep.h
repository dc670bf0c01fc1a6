/* What the Lockstep plugin offers beyond ggml's backend interface.
 *
 * The library exports only ggml_backend_init. Ask its registry for each function by the name of its type, less "_t":
 *
 *     ggml_backend_reg_t registry = ggml_backend_reg_by_name(LOCKSTEP_REGISTRY);
 *     lockstep_numerics_version_t version = LOCKSTEP_FUNCTION(registry, lockstep_numerics_version);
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
struct ggml_tensor;

/* The version of the arithmetic. It rises whenever any op's result changes. */
typedef int (*lockstep_numerics_version_t)(void);

/* The reference device, which runs on the CPU and gives the same bits as a GPU. Beside GPUs it is not listed. */
typedef struct ggml_backend_device *(*lockstep_reference_device_t)(void);

/* A device for checking old receipts, which is never listed. It computes numerics 1 on the CPU, with the bits of the
 * family "hopper", "ampere" or "turing". Any other name gives NULL. All of a model's layers must be put on it. */
typedef struct ggml_backend_device *(*lockstep_numerics1_device_t)(const char *family);

/* The "family" of a device's receipts: that of a device of numerics 1, and "any" for all others. */
typedef const char *(*lockstep_device_family_t)(struct ggml_backend_device *device);

/* What the check of a device's tensor cores found, in words. */
typedef const char *(*lockstep_device_self_check_t)(struct ggml_backend_device *device);

/* Whether a device uses a file of `lockstep tune`, in words. */
typedef const char *(*lockstep_device_tuning_t)(struct ggml_backend_device *device);

/* Whether the plugin computes a node of a scheduled graph that lies in host memory, where ggml's CPU backend shares
 * its buffer. */
typedef int (*lockstep_computes_in_host_memory_t)(const struct ggml_tensor *node);

/* A count that rises with each backend that is started on the plugin. If making a context has not raised it, the
 * context does not use the plugin. */
typedef int (*lockstep_backends_opened_t)(void);

#ifdef __cplusplus
}
#endif

#endif
