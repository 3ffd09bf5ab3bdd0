//! How the real driver behaves, as measured on CUDA 13.0. The simulator is held to the same.
//!
//! `CUDA_TEST_DRIVER` chooses the driver. On a GPU each test has a process of its own.

#![cfg(all(feature = "driver", target_os = "linux"))]

#[macro_use]
mod raw;

mod address_space;
mod capture;
mod copies;
mod grants;
mod graphs;
mod green;
mod kernels;
mod log;
mod pointers;
mod pool_reuse;
mod pools;
mod process;
mod sharing;
mod streams;
mod vmm;
mod words;

use cuda_test_utils::sim::{FindingKind, Machine};
use cuda_test_utils::{TestDriver, isolated, require};
use raw::Gpu;

const MEASURED_ON: i32 = 13000;

fn is_simulated() -> bool {
    TestDriver::from_env().expect("the driver that was asked for").machine().is_some()
}

/// Runs `test` on the chosen driver. The simulator must then have found only `expected`.
fn conform_finding(expected: &[FindingKind], test: impl FnOnce(&Gpu)) {
    if is_simulated() {
        let machine = Machine::new();
        test(&Gpu::on(&machine));
        let findings = machine.findings();
        assert!(findings.iter().map(|it| &it.kind).eq(expected), "{findings:#?}");
        return;
    }
    alone(|| {
        let api = TestDriver::from_env().expect("a GPU").driver().api().clone();
        let gpu = Gpu::unopened(api, None).open();
        let version: i32 = get!(gpu.cuDriverGetVersion());
        require!(version >= MEASURED_ON, "the driver is older than CUDA 13");
        test(&gpu);
    });
}

fn conform(test: impl FnOnce(&Gpu)) {
    conform_finding(&[], test);
}

/// Like `isolated`, but harmless inside it, and the child cannot hang.
fn alone(test: impl FnOnce()) {
    isolated(|| {
        // SAFETY: the signal ends the process, and so runs no handler.
        unsafe { libc::alarm(120) };
        test();
    });
}
