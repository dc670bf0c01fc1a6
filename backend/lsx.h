/* Temporary marks of time. */
int lsx_on(void);
void LSX(int mark);
