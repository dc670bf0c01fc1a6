#include "cli/host/tokenizer.h"

#include "cli/common/util.h"
#include "compat/llama/abi.h"

#include <stdlib.h>

void *tokenizer_of(const struct model *model) {
    void *vocabulary = ls_llama.llama_model_get_vocab(model->handle);
    return ls_llama.llama_vocab_type(vocabulary) ? vocabulary : NULL;
}

/* llama.cpp's tokenizer takes about 70 bytes of memory for each of the text's, and time that grows with the square of
 * the number of special tokens. So a text that is far too long is found out piece by piece. */
static char *check_length(void *vocabulary, const char *text, int length, struct tokenizing how) {
    enum { PIECE = 1 << 14, MOST_ADDED_BY_A_CUT = 64 };
    int count = 0;
    for (int start = 0, end = PIECE; end < length; start = end, end += PIECE) {
        while ((text[end] & 0xc0) == 0x80) { /* within a character */
            end++;
        }
        count += -ls_llama.llama_tokenize(vocabulary, text + start, end - start, NULL, 0, false, how.parse_special);
        count -= MOST_ADDED_BY_A_CUT;
        if (count > how.most_tokens) {
            return text_of("the text is too long: the limit is %d tokens, and its first %d bytes have more",
                           how.most_tokens, end);
        }
    }
    return NULL;
}

char *tokenize(const struct model *model, const char *text, size_t length, struct tokenizing how, int32_t **ids,
               int *count) {
    enum { MOST_ADDED = 8 };
    void *vocabulary = tokenizer_of(model);
    char *problem = vocabulary ? check_length(vocabulary, text, (int)length, how)
                               : text_of("%s has no tokenizer; give token ids", model->options->model);
    if (problem) {
        return problem;
    }
    /* A token for each byte is nearly always enough. If not, the host gives the number needed, negated. */
    *ids = NULL;
    for (*count = -(int)length - MOST_ADDED; *count < 0;) {
        free(*ids);
        *ids = allocate((size_t) - *count, sizeof **ids);
        *count = ls_llama.llama_tokenize(vocabulary, text, (int32_t)length, *ids, -*count, how.add_special,
                                         how.parse_special);
    }
    return NULL;
}
