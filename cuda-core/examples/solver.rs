//! Solves a tridiagonal system by Jacobi's method, in one graph that loops until it converges.
//!
//! The host queues one replay, and hears nothing until the answer is there.

use std::error::Error;

use cuda_core::{Graph, Grid, Program};
use cuda_test_utils::TestDriver;

const SOURCE: &str = r#"
// One sweep for 4 x[i] - x[i - 1] - x[i + 1] = b[i].
extern "C" __global__ void sweep(
    const float* b, const float* x, float* next, unsigned len, float tolerance,
    unsigned* has_moved, unsigned* sweeps)
{
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= len) return;
    next[i] = (b[i] + (i > 0 ? x[i - 1] : 0.0f) + (i + 1 < len ? x[i + 1] : 0.0f)) / 4;
    if (fabsf(next[i] - x[i]) > tolerance) *has_moved = 1;
    if (i == 0) ++*sweeps;
}"#;

const LEN: usize = 10_000;
const MOST_SWEEPS: u32 = 1000;
const TOLERANCE: f32 = 1e-5;

fn main() -> Result<(), Box<dyn Error>> {
    let driver = TestDriver::from_env()?;
    println!("{}", driver.describe()?);
    let device = driver.open(0)?;
    simulate(&driver);
    let sweep = device.compile(&Program::new(SOURCE).name("sweep.cu"))?.kernel("sweep")?;
    let stream = device.new_stream()?;
    let (mut b, mut x) = (stream.zeros::<f32>(LEN)?, stream.zeros::<f32>(LEN)?);
    let mut sweeps = stream.zeros::<u32>(1)?;

    let mut graph = Graph::capture(&device, |capture| {
        capture.fill(&mut x, 0.0)?;
        capture.fill(&mut sweeps, 0)?;
        let mut has_moved = capture.alloc::<u32>(1)?;
        capture.fill(&mut has_moved, 1)?;
        capture.repeat_while(&mut has_moved, MOST_SWEEPS, |body, mut has_moved| {
            let mut next = body.alloc::<f32>(LEN)?;
            body.fill(&mut has_moved, 0)?;
            let arguments = (&b, &x, &mut next, LEN as u32, TOLERANCE, has_moved, &mut sweeps);
            // SAFETY: the three arrays have `LEN` floats, and the last two arguments one word each.
            unsafe { body.launch(&sweep, Grid::for_len(LEN), arguments)? };
            body.copy(&next, &mut x)
        })
    })?;

    // The same graph makes as many turns as each system needs.
    let mut random = fastrand::Rng::with_seed(1);
    for scale in [0.001, 1.0] {
        let right_side = Vec::from_iter((0..LEN).map(|_| scale * random.f32()));
        stream.upload_into(&right_side, &mut b)?;
        graph.replay(&stream)?;
        let found = (stream.download(&x)?, stream.download(&sweeps)?[0]);
        if found != solve_on_cpu(&right_side) || found.1 == MOST_SWEEPS {
            return Err(format!("after {} sweeps, the answer is not the CPU's", found.1).into());
        }
        println!("values up to {scale}: converged in {} sweeps, to the CPU's answer", found.1);
    }
    Ok(())
}

/// The next values, and whether any has moved.
fn sweep_on_cpu(b: &[f32], x: &[f32]) -> (Vec<f32>, bool) {
    let at = |index: usize| x.get(index).copied().unwrap_or(0.0);
    let next = Vec::from_iter((0..LEN).map(|i| (b[i] + at(i.wrapping_sub(1)) + at(i + 1)) / 4.0));
    let has_moved = next.iter().zip(x).any(|(new, old)| (new - old).abs() > TOLERANCE);
    (next, has_moved)
}

fn solve_on_cpu(b: &[f32]) -> (Vec<f32>, u32) {
    let (mut x, mut has_moved, mut sweeps) = (vec![0.0; LEN], true, 0);
    while has_moved && sweeps < MOST_SWEEPS {
        (x, has_moved) = sweep_on_cpu(b, &x);
        sweeps += 1;
    }
    (x, sweeps)
}

/// The simulator runs no GPU code, so it is told what the kernel does. On a GPU this does nothing.
fn simulate(driver: &TestDriver) {
    driver.register_kernel("sweep", |launch| {
        let (b, x) = (launch.read(launch.param(0), LEN), launch.read(launch.param(1), LEN));
        let ((next, has_moved), sweeps) =
            (sweep_on_cpu(&b, &x), launch.read::<u32>(launch.param(6), 1));
        launch.write(launch.param(2), &next);
        launch.write(launch.param(5), &[u32::from(has_moved)]);
        launch.write(launch.param(6), &[sweeps[0] + 1]);
    });
}
