//! What is asked, and what is answered.

use std::num::NonZeroUsize;

use super::config::Config;

pub(crate) struct Request {
    pub(crate) id: usize,
    /// Not empty, and within the vocabulary.
    pub(crate) prompt: Vec<u32>,
    pub(crate) new_tokens: NonZeroUsize,
    pub(crate) wants_logits: bool,
}

pub(crate) struct Response {
    pub(crate) id: usize,
    pub(crate) tokens: Vec<u32>,
    /// Those from which the last token was chosen, if they were wanted.
    pub(crate) logits: Vec<f32>,
}

impl Request {
    pub(crate) fn total_len(&self) -> usize {
        self.prompt.len() + self.new_tokens.get()
    }
}

/// Prompts of at most `longest` tokens.
pub(crate) fn seeded_prompts(count: usize, longest: usize, config: &Config) -> Vec<Vec<u32>> {
    let (mut random, vocabulary) = (fastrand::Rng::with_seed(2), config.vocabulary as u32);
    let mut prompt =
        |_| (0..random.usize(1..=longest.min(24))).map(|_| random.u32(..vocabulary)).collect();
    (0..count).map(&mut prompt).collect()
}
