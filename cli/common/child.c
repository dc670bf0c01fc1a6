#include "cli/common/child.h"

#include "cli/common/util.h"
#include "env/log.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Returns 0 in the child. */
static pid_t start(void) {
    signal(SIGCHLD, SIG_DFL); /* were it inherited as ignored, the child's status would be lost */
    fflush(stdout);
    const pid_t child = fork();
    if (child < 0) {
        fail("cannot start a process: %s", strerror(errno));
    }
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL); /* it must not keep the GPU once its parent is stopped */
    }
    return child;
}

static int wait_for(pid_t child) {
    int status = 0;
    if (waitpid(child, &status, 0) != child) {
        fail("lost a process: %s", strerror(errno));
    }
    return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

int child_report_crash(int status) {
    if (status < 0) {
        ls_log(LS_LOG_ERROR, "the device check crashed (%s)", strsignal(-status));
    }
    return status < 0 ? STATUS_ERROR : status;
}

/* All that was written to a file in memory, as text. */
static char *contents(int file) {
    const off_t size = lseek(file, 0, SEEK_END);
    char *text = allocate((size_t)size + 1, 1);
    if (pread(file, text, (size_t)size, 0) != size) {
        fail("cannot read what a process wrote: %s", strerror(errno));
    }
    return text;
}

int child_call(int (*work)(void *data), void *data, size_t size, char **output) {
    void *shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const int sink = output ? memfd_create("output", MFD_CLOEXEC) : STDERR_FILENO;
    if (shared == MAP_FAILED || sink < 0) {
        fail("cannot share memory with a process: %s", strerror(errno));
    }
    memcpy(shared, data, size);
    const pid_t child = start();
    if (child == 0) {
        dup2(sink, STDOUT_FILENO);
        dup2(sink, STDERR_FILENO);
        const int status = work(shared);
        fflush(stdout);
        _exit(status);
    }
    const int status = wait_for(child);
    memcpy(data, shared, size);
    munmap(shared, size);
    if (output) {
        *output = contents(sink);
        close(sink);
    }
    return status;
}

static int execute(void *data) {
    char *const *words = *(char *const **)data;
    execv(words[0], words);
    fprintf(stderr, "%s: %s\n", words[0], strerror(errno));
    return STATUS_ERROR;
}

int child_execute(const char *const *words, char **output) {
    return child_call(execute, (void *)&words, sizeof words, output);
}
