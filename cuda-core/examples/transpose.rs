//! Transposes a matrix tile by tile through tensor maps, and checks it against the CPU.
//!
//! Neither side is a multiple of the tile. The maps clip those edges, so the kernel has no bounds.

use std::error::Error;

use cuda_core::{Grid, Kernel, Program, Stream, Swizzle, TensorMap};
use cuda_test_utils::TestDriver;

const SOURCE: &str = r#"
#include <cuda.h>

// One block moves one tile. `mask` has the bits of a row's number that its swizzle uses.
extern "C" __global__ void transpose(
    const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to, unsigned mask)
{
    __shared__ __align__(1024) unsigned loaded[32 * 32];
    __shared__ __align__(1024) unsigned turned[32 * 32];
    __shared__ unsigned long long arrivals;
    unsigned side = blockDim.x, barrier = __cvta_generic_to_shared(&arrivals);
    int column = blockIdx.x * side, row = blockIdx.y * side;
    bool is_first = threadIdx.x == 0 && threadIdx.y == 0;

    if (is_first) {
        asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" :: "r"(barrier) : "memory");
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
            :: "r"(barrier), "r"(side * side * 4) : "memory");
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%2, %3}], [%4];"
            :: "r"(unsigned(__cvta_generic_to_shared(loaded))), "l"(&from), "r"(column), "r"(row),
               "r"(barrier) : "memory");
    }
    __syncthreads();
    for (unsigned has_arrived = 0; !has_arrived;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
            : "=r"(has_arrived) : "r"(barrier) : "memory");

    // A swizzle swaps the 16-byte pieces of each 128 bytes, by the number of those 128.
    auto at = [=](unsigned y, unsigned x) { unsigned i = y * side + x; return i ^ (i / 32 & mask) * 4; };
    turned[at(threadIdx.x, threadIdx.y)] = loaded[at(threadIdx.y, threadIdx.x)];
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
    if (is_first)
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group [%0, {%1, %2}], [%3];"
            "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
            :: "l"(&to), "r"(row), "r"(column), "r"(unsigned(__cvta_generic_to_shared(turned))) : "memory");
}"#;

const ROWS: usize = 1001;
const COLUMNS: usize = 333;
/// The words from one row to the next, before and after. Each is a multiple of 16 bytes.
const PITCHES: (usize, usize) = (336, 1008);
const UNTOUCHED: u32 = u32::MAX;

fn main() -> Result<(), Box<dyn Error>> {
    let driver = TestDriver::from_env()?;
    println!("{}", driver.describe()?);
    let device = driver.open(0)?;
    simulate(&driver);
    let kernel = device.compile(&Program::new(SOURCE).name("transpose.cu"))?.kernel("transpose")?;
    let stream = device.new_stream()?;
    let tilings = [
        (Swizzle::None, 32, 0),
        (Swizzle::Bytes32, 8, 1),
        (Swizzle::Bytes64, 16, 3),
        (Swizzle::Bytes128, 32, 7),
    ];
    for (swizzle, side, mask) in tilings {
        check(&transpose(&stream, &kernel, swizzle, side, mask)?)?;
        println!("{ROWS} x {COLUMNS} in tiles of {side}, swizzle {swizzle:?}: as on the CPU");
    }
    Ok(())
}

fn transpose(
    stream: &Stream,
    kernel: &Kernel,
    swizzle: Swizzle,
    side: u32,
    mask: u32,
) -> cuda_core::Result<Vec<u32>> {
    let map = |shape: [usize; 2], pitch| {
        TensorMap::tiled(&shape, &[side, side]).strides(&[pitch, 1]).swizzle(swizzle).build()
    };
    let (from, to) = (map([ROWS, COLUMNS], PITCHES.0)?, map([COLUMNS, ROWS], PITCHES.1)?);
    let matrix = stream.upload(&Vec::from_iter(0..(ROWS * PITCHES.0) as u32))?;
    let mut turned = stream.upload(&vec![UNTOUCHED; COLUMNS * PITCHES.1])?;
    let tiles = |len: usize| (len as u32).div_ceil(side);
    let grid = Grid::new((tiles(COLUMNS), tiles(ROWS)), (side, side));
    // SAFETY: the kernel reaches memory only through the maps, whose tiles fit its shared memory.
    unsafe { stream.launch(kernel, grid, (from.over(&matrix)?, to.over_mut(&mut turned)?, mask))? };
    stream.download(&turned)
}

fn check(turned: &[u32]) -> Result<(), String> {
    for (index, &found) in turned.iter().enumerate() {
        let (column, row) = (index / PITCHES.1, index % PITCHES.1);
        let expected = if row < ROWS { (row * PITCHES.0 + column) as u32 } else { UNTOUCHED };
        // A store runs on to the end of a row's last 16 bytes.
        if found != expected && !(ROWS..ROWS.next_multiple_of(4)).contains(&row) {
            return Err(format!("element ({column}, {row}) is {found}, and should be {expected}"));
        }
    }
    Ok(())
}

/// The simulator runs no GPU code, so it is told what the kernel does. On a GPU this does nothing.
fn simulate(driver: &TestDriver) {
    driver.register_kernel("transpose", |launch| {
        let matrix = launch.read::<u32>(launch.address(0), ROWS * PITCHES.0);
        for column in 0..COLUMNS {
            let turned = Vec::from_iter(matrix[column..].iter().step_by(PITCHES.0).copied());
            launch.write(launch.address(1) + (4 * column * PITCHES.1) as u64, &turned);
        }
    });
}
