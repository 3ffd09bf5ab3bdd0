// A program on the static runtime that knows nothing of Ferrule. It behaves as those of workloads.py do.
//
// With arguments, it prints a number at once, and another for each line of input:
//   launches THREADS   the nanoseconds of a launch
//   serve GIB          the milliseconds until a kernel has run, while it holds that much
//   link GIB           the milliseconds of a copy of that much, up and down in turn
//   leave GIB          nothing of interest, while it holds all but that much
#include <poll.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#define CHECK(call) \
    if (cudaError_t error = (call)) { \
        fprintf(stderr, "line %d: %s\n", __LINE__, cudaGetErrorName(error)); \
        exit(1); \
    }

using Clock = std::chrono::steady_clock;
constexpr size_t MIB = 1 << 20, WORDS = 16 * MIB, TOO_MUCH = 6144 * MIB;

__global__ void nothing() {}

__global__ void mix(unsigned* to, const unsigned* from, size_t from_words) {
    size_t at = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    to[at] = to[at] * 31 + from[(at * 7 + 1) % from_words] + at;
}

double milliseconds_since(Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

double time_launches(int count) {
    constexpr int LAUNCHES = 500, ROUNDS = 12;
    std::vector<std::thread> threads;
    std::vector<double> times(count * ROUNDS);
    for (int thread = 0; thread < count; thread++) {
        threads.emplace_back([&times, thread] {
            cudaStream_t stream;
            CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
            for (int round = 0; round < ROUNDS; round++) {
                auto start = Clock::now();
                for (int launch = 0; launch < LAUNCHES; launch++) nothing<<<1, 1, 0, stream>>>();
                times[thread * ROUNDS + round] = milliseconds_since(start) * 1e6 / LAUNCHES;
                CHECK(cudaStreamSynchronize(stream));
            }
            CHECK(cudaStreamDestroy(stream));
        });
    }
    for (auto& thread : threads) thread.join();
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

template <typename Measure>
void answer(Measure measure) {
    do {
        printf("%.1f\n", measure());
        fflush(stdout);
    } while (getchar() != EOF);
}

void copy(size_t bytes) {
    void *from, *to;
    CHECK(cudaMallocHost(&from, bytes / 8));
    CHECK(cudaMalloc(&to, bytes / 8));
    answer([&] {
        auto start = Clock::now();
        for (int part = 0; part < 8; part++) CHECK(cudaMemcpyAsync(to, from, bytes / 8, cudaMemcpyDefault));
        CHECK(cudaDeviceSynchronize());
        std::swap(from, to);
        return milliseconds_since(start);
    });
}

void leave(size_t bytes) {
    size_t free, total;
    void* held;
    CHECK(cudaMemGetInfo(&free, &total));
    CHECK(cudaMalloc(&held, free - bytes));
    answer([] { return 0.0; });
}

void serve(size_t bytes) {
    unsigned *held, last = 0;
    CHECK(cudaMalloc(&held, bytes));
    CHECK(cudaMemset(held, 7, bytes));
    answer([&] {
        auto start = Clock::now();
        nothing<<<1, 1>>>();
        CHECK(cudaDeviceSynchronize());
        double time = milliseconds_since(start);
        CHECK(cudaMemcpy(&last, held + bytes / 4 - 1, 4, cudaMemcpyDeviceToHost));
        if (last != 0x07070707) exit(2);
        return time;
    });
}

// It takes memory in every way that the runtime has, and captures a graph in each round.
void work() {
    unsigned *large, *small, *pitched, *managed, *ordered, *temporary, result[2];
    size_t pitch;
    cudaArray_t array;
    cudaStream_t stream;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<unsigned>();
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaMalloc(&large, 4 * WORDS));
    CHECK(cudaMalloc(&small, 4096));
    CHECK(cudaMallocPitch(&pitched, &pitch, 4096, 1024));
    CHECK(cudaMallocManaged(&managed, 4096));
    CHECK(cudaMallocArray(&array, &format, 1024, 1024));
    CHECK(cudaMemset(small, 1, 4096));
    CHECK(cudaMemset2D(pitched, pitch, 2, 4096, 1024));
    CHECK(cudaMemcpy2DToArray(array, 0, 0, pitched, pitch, 4096, 1024, cudaMemcpyDeviceToDevice));
    for (pollfd input = {0, POLLIN, 0}; !input.revents; poll(&input, 1, 0)) {
        cudaGraph_t graph;
        cudaGraphExec_t replay;
        CHECK(cudaMemsetAsync(large, 0, 4 * WORDS, stream));
        CHECK(cudaMallocAsync(&ordered, 4 * MIB, stream));
        CHECK(cudaMemcpy2DFromArrayAsync(ordered, 4096, array, 0, 0, 4096, 1024, cudaMemcpyDeviceToDevice, stream));
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        CHECK(cudaMallocAsync(&temporary, 4 * MIB, stream));
        CHECK(cudaMemcpyAsync(temporary, pitched, 4096, cudaMemcpyDeviceToDevice, stream));
        for (unsigned* from : {small, ordered, temporary}) mix<<<WORDS / 256, 256, 0, stream>>>(large, from, 1024);
        CHECK(cudaFreeAsync(temporary, stream));
        CHECK(cudaStreamEndCapture(stream, &graph));
        CHECK(cudaGraphInstantiate(&replay, graph));
        for (int step = 0; step < 8; step++) CHECK(cudaGraphLaunch(replay, stream));
        CHECK(cudaFreeAsync(ordered, stream));
        CHECK(cudaMemcpyAsync(managed, large + WORDS - 2, 8, cudaMemcpyDefault, stream));
        CHECK(cudaMemcpy(result, managed, 8, cudaMemcpyDefault));
        CHECK(cudaGraphExecDestroy(replay));
        CHECK(cudaGraphDestroy(graph));
        printf("%08x%08x\n", result[0], result[1]);
        fflush(stdout);
    }
    void* more;
    cudaError_t requests[] = {
        cudaMalloc(&more, TOO_MUCH),
        cudaMallocAsync(&more, TOO_MUCH, stream),
        cudaMallocPitch(&more, &pitch, MIB, TOO_MUCH / MIB),
        cudaMallocArray(&array, &format, 49152, 32768),
        cudaDeviceSetLimit(cudaLimitStackSize, 24 << 10),
    };
    bool is_refused = std::all_of(requests, std::end(requests), [](auto it) { return it == cudaErrorMemoryAllocation; });
    puts(is_refused ? "refused" : "granted");
    CHECK(cudaDeviceReset());
    CHECK(cudaMalloc(&small, 4096));
    CHECK(cudaMemset(small, 1, 4096));
    CHECK(cudaFree(small));
}

int main(int count, char** arguments) {
    std::string mode = count == 3 ? arguments[1] : "";
    size_t number = count == 3 ? atol(arguments[2]) : 0, bytes = number * 1024 * MIB;
    if (mode == "launches") {
        answer([&] { return time_launches(number); });
    } else if (mode == "serve") {
        serve(bytes);
    } else if (mode == "link") {
        copy(bytes);
    } else if (mode == "leave") {
        leave(bytes);
    } else {
        work();
    }
}
