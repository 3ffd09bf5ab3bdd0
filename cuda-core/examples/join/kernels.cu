// tables.rs has the same constants and functions, for the CPU.
typedef unsigned long long u64;

struct __align__(16) Row { u64 key, value; };

const int QUERIES = 4, PARTITIONS = 8, GROUPS = 64;

__device__ u64 hash(u64 x) {
    x = (x ^ (x >> 31)) * 0x9E3779B97F4A7C15ull;
    return ((x ^ (x >> 29)) * 0xBF58476D1CE4E5B9ull) >> 32;
}

// A number below `limit`, which is at most 2^32.
__device__ u64 below(u64 limit, u64 x) { return hash(x) * limit >> 32; }

__device__ u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// A row's index runs on from the orders into the items.
extern "C" __global__ void generate(Row* rows, u64 len, u64 first, u64 orders) {
    u64 at = thread_index(), index = first + at;
    if (at >= len) return;
    rows[at] = index < orders ? Row{index, below(GROUPS, index)} : Row{below(orders, index), index % 1000};
}

// Appends the rows with `key & mask == wanted`. `counts` has each partition's count, and then the total.
extern "C" __global__ void keep(const Row* rows, u64 len, u64 mask, u64 wanted, Row* kept, u64* counts) {
    __shared__ unsigned in_block[PARTITIONS + 1];
    __shared__ u64 start;
    if (threadIdx.x <= PARTITIONS) in_block[threadIdx.x] = 0;
    __syncthreads();
    u64 at = thread_index();
    Row row = at < len ? rows[at] : Row{};
    bool is_kept = at < len && (row.key & mask) == wanted;
    unsigned place = 0;
    if (is_kept) {
        atomicAdd(&in_block[row.key / QUERIES % PARTITIONS], 1);
        place = atomicAdd(&in_block[PARTITIONS], 1);
    }
    __syncthreads();
    if (threadIdx.x <= PARTITIONS && in_block[threadIdx.x] > 0) {
        u64 before = atomicAdd(&counts[threadIdx.x], u64(in_block[threadIdx.x]));
        if (threadIdx.x == PARTITIONS) start = before;
    }
    __syncthreads();
    if (is_kept) kept[start + place] = row;
}

// A slot is 0, or has an order's key plus one above its group.
extern "C" __global__ void build(const Row* orders, u64 len, u64* slots, u64 slot_count) {
    if (thread_index() >= len) return;
    Row order = orders[thread_index()];
    u64 at = below(slot_count, order.key);
    while (atomicCAS(&slots[at], 0, (order.key + 1) * GROUPS + order.value) != 0)
        at = at + 1 == slot_count ? 0 : at + 1;
}

extern "C" __global__ void probe(const Row* items, u64 len, const u64* slots, u64 slot_count, u64* sums) {
    __shared__ unsigned in_block[GROUPS];
    if (threadIdx.x < GROUPS) in_block[threadIdx.x] = 0;
    __syncthreads();
    if (thread_index() < len) {
        Row item = items[thread_index()];
        u64 at = below(slot_count, item.key);
        while (slots[at] != 0 && slots[at] / GROUPS != item.key + 1)
            at = at + 1 == slot_count ? 0 : at + 1;
        if (slots[at] != 0) atomicAdd(&in_block[slots[at] % GROUPS], unsigned(item.value));
    }
    __syncthreads();
    if (threadIdx.x < GROUPS) atomicAdd(&sums[threadIdx.x], u64(in_block[threadIdx.x]));
}
