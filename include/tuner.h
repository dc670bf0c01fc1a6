/* What `lockstep tune` asks of the plugin. It is no public interface: both must be of one version. */
#ifndef LS_INCLUDE_TUNER_H
#define LS_INCLUDE_TUNER_H

#include <stdbool.h>

enum { LS_MOST_OPTIONS = 16, LS_SETTING_WORD = 32 };

/* Something that a card can do in several ways, all with the same bits. */
struct ls_setting {
    char name[LS_SETTING_WORD];
    bool is_attention; /* it governs that, and no products with weights */
    const char *type;  /* of the weights whose products it governs, as ggml names it, or NULL for all */
    int tokens[2];     /* batches at both ends of the range that it governs */
    int chosen;        /* the option in force. The first leaves the choice to the built-in table. */
    int count;
    struct ls_option {
        char name[LS_SETTING_WORD];
        bool is_worth_timing;
    } options[LS_MOST_OPTIONS];
};

/* Each function takes a ggml_backend_dev_t that has been started. The caller frees the texts. */
struct ls_tuner {
    const char *version;
    /* Returns NULL, or why the device cannot have a tuning file. */
    const char *(*path)(void *device, char **path);
    /* The tuning file for the options in force, or NULL if memory has run out. */
    char *(*text)(void *device);
    /* Settings are numbered from 0. Returns false past the last. */
    bool (*setting)(void *device, int number, struct ls_setting *setting);
    /* Holds from the next graph on. One that no scheduler has made is planned anew each time. */
    void (*choose)(void *device, int number, int option);
};

typedef const struct ls_tuner *(*lockstep_tuner_t)(void);

#endif
