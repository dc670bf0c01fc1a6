/* Each call of the CUDA driver first selects its GPU. Here that fails once and then works, as after a passing fault.
 * The call must then report the failure, since it was not made. This needs no GPU. */
#include "backend/cuda/driver.c" // NOLINT(bugprone-suspicious-include): the driver's table is private to it

static int selections;

/* The linker sends the driver's cudaSetDevice here. */
cudaError_t __wrap_cudaSetDevice(int ordinal);
cudaError_t __wrap_cudaSetDevice(int ordinal) {
    (void)ordinal;
    return selections++ ? cudaSuccess : cudaErrorDevicesUnavailable;
}

static int failures;

static void expect_failure(const char *call, int code) {
    const bool reported = code == cudaErrorDevicesUnavailable && selections == 1;
    printf("%s %s\n", reported ? "ok" : "FAIL", call);
    failures += !reported;
    selections = 0;
}

int main(void) {
    const struct ls_device device = {0};
    char bytes[2] = {0};
    void *queue = bytes;
    void *made = NULL;
    const struct ls_transfer copy = {.to = bytes, .from = bytes + 1, .size = 1, .rows = 1};
    const union ls_kernel_args args = {0};
    const struct ls_launch_config how = {0};
    expect_failure("allocate", driver.allocate(&device, 1, &made));
    expect_failure("fill", driver.fill(&device, queue, bytes, 0, 1));
    expect_failure("transfer", driver.transfer(&device, queue, &copy));
    expect_failure("open_queue", driver.open_queue(&device, &made));
    expect_failure("drain", driver.drain(&device, queue));
    expect_failure("launch", driver.launch(&device, LS_KERNEL_copy, &args, &how));
    expect_failure("signal", driver.signal(&device, queue, bytes));
    expect_failure("await", driver.await(&device, queue, bytes));
    expect_failure("begin_capture", driver.begin_capture(&device, queue));
    expect_failure("replay", driver.replay(&device, queue, bytes));
    return failures != 0;
}
