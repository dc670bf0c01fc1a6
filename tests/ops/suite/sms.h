/* A GPU that is told it has another number of SMs picks other tiles and splits, and must give the same bits. */
#ifndef LS_TESTS_SMS_H
#define LS_TESTS_SMS_H

/* `device` is one of the plugin's, with no backend yet. Ends the program unless `count` spells a number from
 * 1 to 512. */
void set_sms(void *device, const char *count);

#endif
