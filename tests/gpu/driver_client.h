/* The stubs' connection to driver.py, which makes every decision. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SYSTEM_NOT_READY 802

struct answer {
    int64_t status, first, second, text_bytes;
};

static int driver = -1;

static void connect_to_driver(void) {
    /* Connect through a descriptor, since the folder's path may be too long for a socket. */
    int folder = open(DRIVER_FOLDER, O_PATH | O_CLOEXEC);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/driver.sock", folder);
    driver = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(driver, (struct sockaddr *)&address, sizeof address) != 0)
        perror("The stand-in's driver cannot be reached");
    close(folder);
}

/* Sends one line, and copies the answer's text to `output`. */
static struct answer ask(FILE *output, const char *verb, const char *argument) {
    char line[512], letter;
    struct answer answer;
    int size = snprintf(line, sizeof line, "%s %.400s\n", verb, argument);
    /* Retry after a signal, since a handled signal does not interrupt a real driver's call. */
    if (TEMP_FAILURE_RETRY(send(driver, line, size, MSG_NOSIGNAL)) != size ||
        TEMP_FAILURE_RETRY(recv(driver, &answer, sizeof answer, MSG_WAITALL)) != sizeof answer)
        return (struct answer){.status = SYSTEM_NOT_READY};
    for (int64_t left = answer.text_bytes; left && recv(driver, &letter, 1, 0) == 1; left--)
        fputc(letter, output);
    fflush(output);
    return answer;
}
