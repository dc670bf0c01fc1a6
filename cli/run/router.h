/* llama-server without a model is a router, which starts a server for each model that a client asks for. */
#ifndef LS_CLI_ROUTER_H
#define LS_CLI_ROUTER_H

#include "cli/run/choices.h"

struct router {
    struct preset *presets; /* the user's, and one for each model that the router will find by itself */
    struct tool any_model;  /* stands for those that appear later, and has the section [*] */
    struct tool *models;
    int count;
};

/* Whether the tool is given models to route. */
bool router_has_models(const struct tool *tool);

/* Lists the models of the presets, of the folder and, if the program is not NULL, of its cache. Each is a tool whose
 * settings can be changed apart from the others'. */
struct router router_read(const struct tool *tool, const char *program);

/* Gives the tool the presets as they are now, in place of the user's file. */
void router_hand_over(const struct router *router, const struct tool *tool);

#endif
