/* The NVIDIA driver, as its management library reports it. That sees GPUs which CUDA hides or cannot use. */
#ifndef LS_CLI_NVML_H
#define LS_CLI_NVML_H

struct nvidia_driver {
    const char *error; /* NULL if the driver answered, or is absent */
    char version[96];  /* empty if it is absent */
    int cuda;          /* the newest that it runs: 1000 * major + 10 * minor */
    unsigned gpus;
};

struct nvidia_driver nvml_ask(void);

#endif
