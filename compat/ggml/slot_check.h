/* A table's size does not show the order of its slots. This finds out which slot each of the host's functions calls. */
#ifndef LS_COMPAT_GGML_SLOT_CHECK_H
#define LS_COMPAT_GGML_SLOT_CHECK_H

/* Returns NULL if each slot that the plugin fills lies where compat/ggml/layouts.c has it, and else what differs. It
 * leaves out graph_optimize, which only a scheduler calls. */
const char *ls_check_slots(void);

#endif
