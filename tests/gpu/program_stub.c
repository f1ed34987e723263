/* Acts as nvidia-smi, nvidia-cuda-mps-control or an idle process, depending on its own name. */
#include "driver_client.h"

#include <errno.h>
#include <string.h>

int main(int count, char **words) {
    char typed[400] = "", letter;
    if (count == 1 && strcmp(program_invocation_short_name, "nvidia-cuda-mps-control") == 0 &&
        fgets(typed, sizeof typed, stdin))
        typed[strcspn(typed, "\n")] = '\0';
    connect_to_driver();
    struct answer answer = ask(stdout, "run", typed);
    enum { EXIT, STAY, DAEMONIZE } next = answer.first;
    if (next == STAY || (next == DAEMONIZE && fork() == 0))
        recv(driver, &letter, 1, 0); /* Until the driver hangs up. */
    return answer.status;
}
