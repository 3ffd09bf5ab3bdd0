//! One step of GPT-2: a token in and a token out, for each request in the batch.

use bytemuck::{Pod, Zeroable};
use cuda_core::{Buffer, Grid, Result, Stream, VirtualBuffer};

use super::config::Config;
use super::math::{Kernels, Multiplier, Rows};
use super::weights::{Affine, Weights};

/// A power of two, as the kernels' sums need.
const THREADS: u32 = 256;

/// One request's part in a step.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Row {
    /// Below the size of the vocabulary.
    pub(crate) token: u32,
    /// Below the number of positions.
    pub(crate) position: u32,
    /// Where its slot starts in the cache. The slot has room for every position.
    pub(crate) slot: usize,
}

/// What the workers share.
pub(crate) struct Model {
    pub(crate) weights: Weights,
    pub(crate) kernels: Kernels,
}

/// What a worker's graphs read and write. Each has room for the largest batch.
pub(crate) struct State {
    pub(crate) rows: Buffer<Row>,
    pub(crate) cache: VirtualBuffer<f32>,
    pub(crate) logits: Buffer<f32>,
    pub(crate) next: Buffer<u32>,
    pub(crate) multiplier: Multiplier,
}

impl Model {
    pub(crate) fn config(&self) -> &Config {
        &self.weights.config
    }

    /// Queues a step for the first `batch` rows. It is ordinary stream code, which a capture records.
    pub(crate) fn step(&self, stream: &Stream, state: &mut State, batch: usize) -> Result<()> {
        let (Self { weights, kernels }, config) = (self, self.config());
        let State { rows, cache, logits, next, multiplier } = state;
        let (width, each_row) = (config.width, Grid::new(batch as u32, THREADS));
        let mut project = |x: &Buffer<f32>, by: &Affine| {
            let mut y = stream.alloc(batch * by.bias.len())?;
            multiplier.multiply(stream, batch, x, (&by.weight, Rows::Inputs), &mut y).map(|()| y)
        };
        let normalise = |x: &Buffer<f32>, by: &Affine| {
            let mut y = stream.alloc::<f32>(x.len())?;
            let arguments = (x, &by.weight, &by.bias, &mut y, width, config.epsilon);
            // SAFETY: `x` and `y` have a row of `width` for each block, and the others have one row.
            unsafe { stream.launch(&kernels.layer_norm, each_row, arguments) }.map(|()| y)
        };
        let add = |y: Buffer<f32>, by: &Affine, x: &mut Buffer<f32>| {
            // SAFETY: as for the layer norm.
            unsafe { stream.launch(&kernels.add_residual, each_row, (&y, &by.bias, x, width)) }
        };

        let (rows, mut x) = (rows.slice(..batch)?, stream.alloc::<f32>(batch * width)?);
        let arguments = (rows, &weights.of_token, &weights.of_position, &mut x, width);
        // SAFETY: each row's token and position are within the two tables.
        unsafe { stream.launch(&kernels.embed, each_row, arguments)? };
        for (index, layer) in weights.layers.iter().enumerate() {
            let qkv = project(&normalise(&x, &layer.attention_norm)?, &layer.attention_in)?;
            let mut attended = stream.alloc::<f32>(batch * width)?;
            let each_head = Grid::new((batch as u32, config.heads as u32), THREADS)
                .shared_memory(config.shared_floats() * size_of::<f32>());
            let (bias, offset) = (&layer.attention_in.bias, 2 * index * width);
            let stride = config.cached_floats();
            let arguments = (rows, &qkv, bias, &mut *cache, &mut attended, width, offset, stride);
            // SAFETY: each row keeps to its own slot, and has a shared score for every position.
            unsafe { stream.launch(&kernels.attend, each_head, arguments)? };
            add(project(&attended, &layer.attention_out)?, &layer.attention_out, &mut x)?;

            let mut inner = project(&normalise(&x, &layer.feed_norm)?, &layer.feed_in)?;
            let arguments = (&layer.feed_in.bias, &mut inner, config.inner);
            // SAFETY: `inner` has a row for each block, as long as the bias.
            unsafe { stream.launch(&kernels.gelu, each_row, arguments)? };
            add(project(&inner, &layer.feed_out)?, &layer.feed_out, &mut x)?;
        }
        let last = normalise(&x, &weights.last_norm)?;
        multiplier.multiply(stream, batch, &last, (&weights.head, Rows::Outputs), logits)?;
        // The other rows may have been lost in a sleep.
        let logits = logits.slice(..batch * config.vocabulary)?;
        let arguments = (logits, next.slice_mut(..batch)?, config.vocabulary);
        // SAFETY: there is a row of logits and a token for each block.
        unsafe { stream.launch(&kernels.choose, each_row, arguments) }
    }
}
