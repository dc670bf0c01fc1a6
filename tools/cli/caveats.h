/* The tools' settings under which llama.cpp itself steps outside the contract. */
#ifndef LS_CLI_CAVEATS_H
#define LS_CLI_CAVEATS_H

/* One warning for each that the tool will run with: the cause and the remedy. The host must be open. */
void caveats_warn(char *const *tool);

#endif
