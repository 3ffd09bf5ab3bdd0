// A CUDA program that does what each line of its input says, and answers with a line.
//
// Its argument is how it reaches the driver: `linked` (if it is built with LINKED), `dlsym`, `deep`,
// `lookup`, or the driver's path. Built with EARLY, it is a library that looks the driver up as it loads.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define FUNCTIONS(F) \
    F(cuInit, , unsigned) F(cuDevicePrimaryCtxRetain, , void **, int) F(cuCtxSetCurrent, , void *) \
    F(cuMemAlloc, _v2, size_t *, size_t) F(cuMemFree, _v2, size_t) F(cuMemGetInfo, _v2, size_t *, size_t *) \
    F(cuMemsetD32, _v2, size_t, unsigned, size_t) F(cuMemcpyDtoH, _v2, void *, size_t, size_t) \
    F(cuCtxSynchronize, , void) F(cuIpcGetMemHandle, , Handle *, size_t) \
    F(cuIpcOpenMemHandle, _v2, size_t *, Handle, unsigned) F(cuIpcCloseMemHandle, , size_t)

typedef struct { unsigned char bytes[64]; } Handle;

#ifdef EARLY
void *early_allocate;

__attribute__((constructor)) static void look_up(void) {
    early_allocate = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2");
}
#else

#define MEMBER(name, version, ...) int (*name)(__VA_ARGS__);
static struct { FUNCTIONS(MEMBER) } cu;
static size_t last;

static void *find(const char *route, const char *name, const char *exported) {
    void *found = NULL;
    const char *file = strchr(route, '/') ? route : strcmp(route, "deep") ? "libcuda.so.1" : "libcuda.so";
    void *driver = dlopen(file, RTLD_LAZY | (strcmp(route, "deep") ? 0 : RTLD_DEEPBIND));
    if (strcmp(route, "lookup")) return dlsym(driver, exported);
    int (*lookup)(const char *, void **, int, size_t, void *) = dlsym(driver, "cuGetProcAddress_v2");
    lookup("cuGetProcAddress", (void **)&lookup, 12000, 0, NULL);
    lookup(name, &found, 12000, 0, NULL);
    return found;
}

static void load(const char *route) {
#ifdef LINKED
#define LINK(name, version, ...) extern int name##version(__VA_ARGS__); cu.name = name##version;
    FUNCTIONS(LINK)
#else
#define FIND(name, version, ...) cu.name = find(route, #name, #name #version);
    FUNCTIONS(FIND)
#endif
    void **early = dlsym(RTLD_DEFAULT, "early_allocate");
    if (early) cu.cuMemAlloc = *early;
}

static void free_last(void) { cu.cuMemFree(last); }
static void write_last(void) { cu.cuMemsetD32(last, 0, 1); }
static void *end(void *status) { exit((size_t)status); }

static long obey(const char *route, const char *verb, const char *word) {
    size_t number = strtoul(word, NULL, 10), spare, total;
    unsigned value = 0;
    void *context;
    Handle handle;
    pthread_t other;
    int code;
    if (!strcmp(verb, "start")) {
        return cu.cuInit(0) ?: cu.cuDevicePrimaryCtxRetain(&context, 0) ?: cu.cuCtxSetCurrent(context);
    }
    if (!strcmp(verb, "kib")) return cu.cuMemAlloc(&last, number << 10);
    if (!strcmp(verb, "mib")) return cu.cuMemAlloc(&last, number << 20);
    if (!strcmp(verb, "free")) return cu.cuMemFree(last);
    if (!strcmp(verb, "free-at-exit")) return atexit(free_last);
    if (!strcmp(verb, "write-at-exit")) return atexit(write_last);
    if (!strcmp(verb, "nvml")) return ((int (*)(void))dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), "nvmlInit_v2"))();
    if (!strcmp(verb, "total")) return cu.cuMemGetInfo(&spare, &total) ?: total >> 20;
    if (!strcmp(verb, "write")) return cu.cuMemsetD32(last, number, 1) ?: cu.cuCtxSynchronize();
    if (!strcmp(verb, "read")) return (code = cu.cuMemcpyDtoH(&value, last, 4)) ? -code : (long)value;
    if (!strcmp(verb, "spin")) {
        while (access(word, F_OK)) cu.cuMemcpyDtoH(&value, last, 4);
        return value;
    }
    if (!strcmp(verb, "newer")) {
        typedef unsigned U;
        int (*fill)(size_t, U, U, U, U, U, U, U, U, U, float) = find(route, "cuFillWithSum", "cuFillWithSum");
        return fill(last, 1, 2, 3, 4, 5, 6, 7, 8, 9, 2.0f);
    }
    if (!strcmp(verb, "command")) {
        int (*command)(const char *, char *, size_t) = dlsym(RTLD_DEFAULT, "ferrule_hook_command");
        return command(word, NULL, 0);
    }
    if (!strcmp(verb, "export") || !strcmp(verb, "import")) {
        FILE *file = fopen(word, *verb == 'e' ? "w" : "r");
        if (*verb == 'e') code = cu.cuIpcGetMemHandle(&handle, last) ?: !fwrite(&handle, sizeof handle, 1, file);
        else code = !fread(&handle, sizeof handle, 1, file) ?: cu.cuIpcOpenMemHandle(&last, handle, 1);
        fclose(file);
        return code;
    }
    if (!strcmp(verb, "close")) return cu.cuIpcCloseMemHandle(last);
    if (!strcmp(verb, "pid")) return getpid();
    // The child outlives a killed parent, until the input ends.
    if (!strcmp(verb, "fork")) {
        if (fork()) return 0;
        while (getchar() != EOF) {}
        exit(0);
    }
    // The child takes the input until it is told to exit.
    if (!strcmp(verb, "child")) return fork() ? wait(&code), code : 0;
    if (!strcmp(verb, "exit")) exit(number);
    // A newer glibc's `exit` would wait for a thread that is reading the input.
    if (!strcmp(verb, "exit-elsewhere")) return pthread_create(&other, NULL, end, (void *)number) ?: pthread_join(other, NULL);
    return -1;
}

int main(int count, char **arguments) {
    char line[256], verb[32];
    load(arguments[1]);
    setbuf(stdin, NULL);
    while (fgets(line, sizeof line, stdin)) {
        char word[200] = "";
        sscanf(line, "%31s %199[^\n]", verb, word);
        printf("%ld\n", obey(arguments[1], verb, word));
        fflush(stdout);
    }
}
#endif
