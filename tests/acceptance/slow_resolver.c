/* Preloaded into a node. Each name under .test is 127.0.0.1, after two seconds, unless the file $RESOLVER_DOWN exists. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    if (name && strstr(name, ".test")) {
        sleep(2);
        if (access(getenv("RESOLVER_DOWN"), F_OK) == 0) return EAI_AGAIN;
        name = "127.0.0.1";
    }
    return real(name, service, hints, found);
}
