#include "tests/ops/suite/report.h"

#include "tests/common/util.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

enum { SHOWN = 3, LINE = 512 };

const char *const check_names[CHECK_COUNT] = {"support", "run",       "oracle", "alone", "order",     "repeat",
                                              "fusion",  "allocator", "guard",  "input", "reference", "golden"};

enum check check_named(const char *name) {
    return name ? choose("check", name, check_names, CHECK_COUNT) : CHECK_COUNT;
}

void report(struct verdict *verdict, enum check check, const char *format, ...) {
    if (verdict->failed >> check & 1) {
        return;
    }
    verdict->failed |= 1U << check;
    char line[LINE];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args); // NOLINT(clang-analyzer-valist.Uninitialized)
    va_end(args);
    const size_t used = strlen(verdict->text);
    snprintf(verdict->text + used, sizeof verdict->text - used, "  %s: %s\n", check_names[check], line);
}

/* An element in hex. Of a quantized block, the first byte that differs. */
static void print_pair(FILE *out, enum ggml_type type, const uint8_t *got, const uint8_t *want) {
    size_t size = ggml_type_size(type);
    size_t skip = 0;
    if (ggml_is_quantized(type)) {
        while (got[skip] == want[skip]) {
            skip++;
        }
        size = 1;
        fprintf(out, " byte %zu", skip);
    }
    uint64_t bits[2] = {0, 0};
    memcpy(&bits[0], got + skip, size);
    memcpy(&bits[1], want + skip, size);
    fprintf(out, " %0*" PRIx64 " want %0*" PRIx64, (int)size * 2, bits[0], (int)size * 2, bits[1]);
}

void report_bits(struct verdict *verdict, enum check check, const char *what, const struct ggml_tensor *like,
                 const uint8_t *got, const uint8_t *want) {
    const size_t size = ggml_type_size(like->type);
    const int64_t total = ggml_nelements(like) / ggml_blck_size(like->type);
    if (memcmp(got, want, (size_t)total * size) == 0) {
        return;
    }
    const int64_t ne[4] = {like->ne[0] / ggml_blck_size(like->type), like->ne[1], like->ne[2], like->ne[3]};
    const int dims = ggml_n_dims(like);
    int64_t low[4] = {INT64_MAX, INT64_MAX, INT64_MAX, INT64_MAX};
    int64_t high[4] = {0};
    int64_t count = 0;
    char text[LINE] = "";
    FILE *out = fmemopen(text, sizeof text - 1, "w");
    if (!out) {
        die("no memory for a report");
    }
    for (int64_t i = 0; i < total; i++, got += size, want += size) {
        if (memcmp(got, want, size) == 0) {
            continue;
        }
        int64_t rest = i;
        for (int d = 0; d < dims && d < 4; rest /= ne[d++]) {
            low[d] = min64(low[d], rest % ne[d]);
            high[d] = max64(high[d], rest % ne[d]);
            if (count < SHOWN) {
                fprintf(out, "%s%" PRId64 "%s", d ? "," : " [", rest % ne[d], d == dims - 1 ? "]" : "");
            }
        }
        if (count++ < SHOWN) {
            print_pair(out, like->type, got, want);
        }
    }
    /* The bounds of the differences tell a bad tile or tail from a rounding that is off everywhere. */
    for (int d = 0; d < dims && d < 4; d++) {
        fprintf(out, "%s%" PRId64 "-%" PRId64, d ? "," : "; all in [", low[d], high[d]);
    }
    fclose(out);
    report(verdict, check, "%s: %" PRId64 " of %" PRId64 " differ:%s]", what, count, total, text);
}
