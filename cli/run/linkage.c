#include "cli/run/linkage.h"

#include "cli/common/child.h"
#include "cli/common/util.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct image {
    char *bytes; /* NULL if the file cannot be read */
    size_t size;
};

static struct image image_open(const char *path) {
    const int file = open(path, O_RDONLY);
    if (file < 0) {
        return (struct image){0};
    }
    const size_t size = (size_t)lseek(file, 0, SEEK_END);
    char *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    return bytes == MAP_FAILED ? (struct image){0} : (struct image){bytes, size};
}

static void image_close(struct image image) {
    if (image.bytes) {
        munmap(image.bytes, image.size);
    }
}

static bool mentions(const char *path, const char *text) {
    const struct image image = image_open(path);
    const bool found = image.bytes && memmem(image.bytes, image.size, text, strlen(text));
    image_close(image);
    return found;
}

/* Returns false unless the file is ELF. *loader is then its dynamic loader, or NULL if it is linked statically. */
static bool read_loader(const char *program, char **loader) {
    const struct image image = image_open(program);
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image.bytes;
    const bool is_elf = image.size >= sizeof *header && memcmp(header->e_ident, ELFMAG, SELFMAG) == 0 &&
                        header->e_ident[EI_CLASS] == ELFCLASS64 && header->e_phoff < image.size &&
                        header->e_phnum * sizeof(Elf64_Phdr) <= image.size - header->e_phoff;
    *loader = NULL;
    for (int i = 0; is_elf && i < header->e_phnum && !*loader; i++) {
        Elf64_Phdr segment;
        memcpy(&segment, image.bytes + header->e_phoff + i * sizeof segment, sizeof segment);
        if (segment.p_type == PT_INTERP && segment.p_offset < image.size) {
            *loader = strndup(image.bytes + segment.p_offset, image.size - segment.p_offset);
        }
    }
    image_close(image);
    return is_elf;
}

/* The path in a line of the loader's list: "\tNAME => PATH (ADDRESS)", or "\tPATH (ADDRESS)" if it is preloaded. */
static char *path_in(char *line) {
    char *arrow = strstr(line, " => ");
    char *address = strrchr(line, '(');
    if (*line != '\t' || !address || address <= line + 1) {
        return NULL;
    }
    address[-1] = '\0';
    return arrow ? arrow + strlen(" => ") : line + 1;
}

/* Returns whether the program, or a library that is not llama.cpp's core, calls ggml to load backends. */
static bool read_list(const char *program, char *list, struct linkage *linkage) {
    static const char loading[] = "ggml_backend_load";
    const bool has_ggml = strstr(list, "libggml") || strstr(list, "libllama");
    bool loads = has_ggml && mentions(program, loading);
    while (list && has_ggml) {
        const char *path = path_in(strsep(&list, "\n"));
        const char *name = path ? basename(path) : "";
        if (starts_with(name, "libggml-base.so")) {
            linkage->base = text_of("%s", path);
        } else if (starts_with(name, "libggml.so")) {
            linkage->ggml = text_of("%s", path);
        } else if (starts_with(name, "libllama.so")) {
            linkage->llama = text_of("%s", path);
        } else if (path && !starts_with(name, "libggml")) {
            loads = loads || mentions(path, loading);
        }
    }
    return loads;
}

/* Looks for the text of ggml's assertions. It is put together here so that this program does not hold it too. */
static bool holds_ggml(const char *program) {
    char *assertion = text_of("%s(%%s) failed", "GGML_ASSERT");
    const bool found = mentions(program, assertion);
    free(assertion);
    return found;
}

struct linkage linkage_of(const char *program) {
    struct linkage linkage = {.kind = LINKAGE_SCRIPT};
    char real[PATH_MAX]; /* $ORIGIN is the folder of the file, and not that of a link to it */
    char *loader = NULL;
    char *list = NULL;
    if (!realpath(program, real) || !read_loader(real, &loader)) {
        return linkage;
    }
    if (loader && child_execute((const char *[]){loader, "--list", real, NULL}, &list) != 0) {
        linkage.kind = LINKAGE_BROKEN;
        linkage.problem = text_of("%.*s", (int)strcspn(list, "\n"), list);
    } else {
        const bool loads_backends = list && read_list(real, list, &linkage);
        const bool is_shared = linkage.base || linkage.llama;
        if (is_shared && !loads_backends) {
            linkage.problem = "it never asks ggml to load backends, so it would run without the plugin";
        } else if (!is_shared && holds_ggml(real)) {
            linkage.problem = "ggml is linked into it statically, so it would run without the plugin. Use a "
                              "llama.cpp that is built with shared libraries";
        }
        linkage.kind = linkage.problem ? LINKAGE_NO_PLUGIN : is_shared ? LINKAGE_SHARED : LINKAGE_OTHER;
    }
    free(loader);
    free(list);
    return linkage;
}

void linkage_load_ggml(const struct linkage *linkage) {
    const char *const libraries[] = {linkage->base, linkage->ggml};
    for (int i = 0; i < COUNT(libraries); i++) {
        /* One that only the program's own search path can complete is loaded with libllama, or fails there. */
        if (libraries[i]) {
            dlopen(libraries[i], RTLD_NOW | RTLD_GLOBAL);
        }
    }
}
