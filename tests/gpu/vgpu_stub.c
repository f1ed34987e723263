/* A stand-in for libvgpu.so, which only prints HAMi-core's greeting. driver.py sets the limits. */
#include <stdio.h>
#include <unistd.h>

__attribute__((constructor)) static void greet(void) {
    dprintf(STDOUT_FILENO, "[HAMI-core Msg(%d)]: Initializing.....\n", getpid());
}
