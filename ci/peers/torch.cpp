// PyTorch's caching allocator, without Python in the way.
#include <c10/cuda/CUDACachingAllocator.h>
#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
#include <c10/cuda/PeerToPeerAccess.h>
#define HAS_PEER_ACCESS_CACHE
#endif

#include "serve.hpp"

// libtorch_cuda normally installs this hook, and the harness does not link it.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace cache = c10::cuda::CUDACachingAllocator;

struct Caching {
    explicit Caching(size_t) { cache::resetPeakStats(0); }
    ~Caching() { cache::emptyCache(); }

    void* allocate(cudaStream_t stream, size_t bytes) {
        return cache::raw_alloc_with_stream(bytes, stream);
    }
    void deallocate(cudaStream_t, void* address, size_t) { cache::raw_delete(address); }
    size_t peak_reserved() { return cache::getDeviceStats(0).reserved_bytes[0].peak; }
};

int main() {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    cache::init(1);
#ifdef HAS_PEER_ACCESS_CACHE
    // Expandable segments read it, and libtorch_cuda normally fills it.
    c10::cuda::detail::init_p2p_access_cache(1);
#endif
    return peer::Server<Caching>().run();
}
