//! What the hardware asks of a tensor map. The driver checks most of this, and says only "invalid".

use std::fmt;
use std::ops::RangeInclusive;

use cuda_driver::{DevicePtr, Interleave, Swizzle, TensorLayout, TensorType, TensorWindow};

use crate::base::{Error, KIB, Result};
use crate::memory::Use;

/// A multiprocessor's shared memory.
const LARGEST_WINDOW: u64 = 228 * KIB as u64;

pub(super) fn broken(rule: fmt::Arguments<'_>) -> Error {
    Error::invalid(format!("the tensor map is not valid: {rule}"))
}

macro_rules! require {
    ($condition:expr, $($rule:tt)*) => {
        if !$condition {
            return Err(broken(format_args!($($rule)*)));
        }
    };
}

pub(super) fn slice_bytes(layout: &TensorLayout) -> Option<u64> {
    match layout.interleave {
        Interleave::Bytes16 => Some(16),
        Interleave::Bytes32 => Some(32),
        _ => None,
    }
}

fn alignment(layout: &TensorLayout) -> u64 {
    slice_bytes(layout).unwrap_or(16)
}

/// `list` is innermost first. Messages number the dimensions from the outermost, as the user does.
fn check_each<T: Copy + Into<i128>>(
    what: &str,
    list: &[T],
    count: usize,
    allowed: RangeInclusive<i128>,
) -> Result<()> {
    require!(list.len() == count, "it takes {count} of {what}, and got {}", list.len());
    for (index, value) in list.iter().rev().map(|&value| value.into()).enumerate() {
        let least = allowed.start();
        let most = allowed.end();
        require!(
            allowed.contains(&value),
            "{what} are from {least} to {most}, and number {index} is {value}"
        );
    }
    Ok(())
}

pub(super) fn check(layout: &TensorLayout) -> Result<()> {
    let rank = layout.extents.len();
    let alignment = alignment(layout);
    let is_interleaved = layout.interleave != Interleave::None;
    require!((1..=5).contains(&rank), "a tensor has 1 to 5 dimensions, not {rank}");
    require!(
        !is_interleaved || rank >= 3,
        "an interleaved tensor has at least 3 dimensions, not {rank}"
    );
    check_each("the extents", &layout.extents, rank, 1..=1 << 31)?;
    check_each("the steps", &layout.steps, rank, 1..=8)?;
    require!(
        is_interleaved || layout.steps[0] == 1,
        "the hardware ignores the innermost step without an interleave, so it must be 1, not {}; \
         load whole rows, and skip elements in the kernel",
        layout.steps[0]
    );
    for (index, &stride) in layout.strides.iter().rev().enumerate() {
        require!(
            stride.is_multiple_of(alignment) && stride < 1 << 40,
            "strides are multiples of {alignment} bytes and under 2^40, and number {index} is \
             {stride} bytes; pad the rows, and give `strides`"
        );
    }
    require!(
        layout.interleave != Interleave::Bytes32 || layout.swizzle == Swizzle::Bytes32,
        "an interleave of 32 bytes needs the swizzle of 32 bytes"
    );
    let is_float = matches!(
        layout.element,
        TensorType::F16 | TensorType::Bf16 | TensorType::F32 | TensorType::F64
    );
    require!(!layout.fills_with_nan || is_float, "only floats can be filled with NaN");
    let sides = window_sides(layout)?;
    let size = layout.element.size() as u64;
    let is_tiled = matches!(layout.window, TensorWindow::Tiled(_));
    let moved =
        sides.iter().zip(&layout.steps).map(|(side, &step)| side / if is_tiled { step } else { 1 });
    let bytes = moved.fold(size, |bytes, side| bytes * u64::from(side));
    require!(bytes <= LARGEST_WINDOW, "a window has at most {LARGEST_WINDOW} bytes, not {bytes}");
    check_row(
        u64::from(sides[0]) * size,
        if is_interleaved { Swizzle::None } else { layout.swizzle },
    )
}

/// The sides of what one load moves, innermost first.
fn window_sides(layout: &TensorLayout) -> Result<Vec<u32>> {
    let rank = layout.extents.len();
    match &layout.window {
        TensorWindow::Tiled(sides) => {
            check_each("the tile's sides", sides, rank, 1..=256).map(|()| sides.clone())
        }
        &TensorWindow::Im2col { ref lower, ref upper, channels, pixels } => {
            require!(rank >= 3, "an im2col tensor has at least 3 dimensions, not {rank}");
            require!(
                (1..=256).contains(&channels),
                "a pixel has 1 to 256 channels, not {channels}"
            );
            require!((1..=1024).contains(&pixels), "a column has 1 to 1024 pixels, not {pixels}");
            let reach = [1 << 15, 1 << 7, 1 << 4][rank - 3];
            check_each("the lower corners", lower, rank - 2, -reach..=reach - 1)?;
            check_each("the upper corners", upper, rank - 2, -reach..=reach - 1)?;
            // Slices of channels come between the images and their pixels.
            let spatial = &layout.extents[usize::from(layout.interleave == Interleave::None)..];
            for ((&lower, &upper), &extent) in lower.iter().zip(upper).zip(spatial) {
                let end = extent as i64 + i64::from(upper);
                require!(end < 1 << 31, "the pixels end before 2^31, and not at {end}");
                require!(
                    end > i64::from(lower),
                    "the corners ({lower}, {upper}) leave no pixel of {extent}"
                );
            }
            Ok(vec![channels, pixels])
        }
        _ => unreachable!("the builder makes no other window"),
    }
}

fn check_row(bytes: u64, swizzle: Swizzle) -> Result<()> {
    require!(
        bytes.is_multiple_of(16),
        "the window's innermost side is a multiple of 16 bytes, not {bytes}"
    );
    let span = match swizzle {
        Swizzle::Bytes32 => 32,
        Swizzle::Bytes64 => 64,
        Swizzle::Bytes128 => 128,
        _ => u64::MAX,
    };
    require!(
        bytes <= span,
        "the window's innermost side, {bytes} bytes, is wider than its swizzle of {span}"
    );
    Ok(())
}

/// The driver is told no length, so it cannot make the first of these checks.
pub(super) fn check_memory(
    layout: &TensorLayout,
    address: DevicePtr,
    bytes: usize,
    usage: Use,
) -> Result<()> {
    let needed = layout.byte_extent();
    let alignment = alignment(layout);
    require!(needed <= bytes as u64, "the tensor spans {needed} bytes, and its view has {bytes}");
    let stored = needed.next_multiple_of(16);
    require!(
        usage == Use::Read || stored <= bytes as u64,
        "a store writes the whole of a row's last 16 bytes, so the view needs {stored} bytes, and has {bytes}"
    );
    require!(
        address.is_aligned_to(alignment as usize),
        "a tensor begins at a multiple of {alignment} bytes, and its view begins at {address:?}"
    );
    Ok(())
}
