/* A PKCS#11 module that passes every call on to the one in SLOW_TOKEN_MODULE, as a distant HSM would.
 *
 * Each signature takes SLOW_TOKEN_MS longer, and waits for as long as a file `token-stalls` is in the
 * working folder. Each stalled signature and each login adds a line to `token-calls`.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Places in the table of version 2.40. */
enum { LOGIN = 18, SIGN_INIT = 42, FUNCTIONS = 68 };

struct table {
    unsigned char version[2];
    void *functions[FUNCTIONS];
};

static struct table real, ours;

static void note(const char *call) {
    FILE *file = fopen("token-calls", "a");
    if (file) {
        fprintf(file, "%s\n", call);
        fclose(file);
    }
}

static unsigned long log_in(unsigned long session, unsigned long user, void *pin, unsigned long length) {
    unsigned long (*next)(unsigned long, unsigned long, void *, unsigned long) = real.functions[LOGIN];
    note("login");
    return next(session, user, pin, length);
}

static unsigned long begin_signing(unsigned long session, void *mechanism, unsigned long key) {
    unsigned long (*next)(unsigned long, void *, unsigned long) = real.functions[SIGN_INIT];
    const char *delay = getenv("SLOW_TOKEN_MS");
    if (access("token-stalls", F_OK) == 0) note("stalled");
    while (access("token-stalls", F_OK) == 0) usleep(10000);
    if (delay) usleep(1000 * atoi(delay));
    return next(session, mechanism, key);
}

unsigned long C_GetFunctionList(struct table **table) {
    void *module = dlopen(getenv("SLOW_TOKEN_MODULE"), RTLD_NOW);
    unsigned long (*get)(struct table **) = module ? dlsym(module, "C_GetFunctionList") : NULL;
    if (!get || get(table) != 0) return 5; /* CKR_GENERAL_ERROR */
    ours = real = **table;
    ours.version[0] = 2;
    ours.version[1] = 40;
    ours.functions[LOGIN] = log_in;
    ours.functions[SIGN_INIT] = begin_signing;
    *table = &ours;
    return 0;
}
