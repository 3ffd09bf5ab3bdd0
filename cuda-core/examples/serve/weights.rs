//! The weights, which every worker and graph shares.

use std::collections::BTreeMap;

use cuda_core::safetensors::Tensor;
use cuda_core::{Arena, Frozen, Stream};

use super::Result;
use super::config::Config;

const HEAD: &str = "lm_head.weight";

/// A matrix with a row for each input, or a layer norm's gain; and a bias.
pub(crate) struct Affine {
    pub(crate) weight: Frozen<f32>,
    pub(crate) bias: Frozen<f32>,
}

pub(crate) struct Layer {
    pub(crate) attention_norm: Affine,
    pub(crate) attention_in: Affine,
    pub(crate) attention_out: Affine,
    pub(crate) feed_norm: Affine,
    pub(crate) feed_in: Affine,
    pub(crate) feed_out: Affine,
}

pub(crate) struct Weights {
    pub(crate) config: Config,
    pub(crate) of_token: Frozen<f32>,
    pub(crate) of_position: Frozen<f32>,
    pub(crate) layers: Vec<Layer>,
    pub(crate) last_norm: Affine,
    /// A row for each token.
    pub(crate) head: Frozen<f32>,
}

impl Weights {
    /// From a checkpoint that transformers has saved.
    pub(crate) fn named(
        stream: &Stream,
        config: Config,
        mut tensors: BTreeMap<String, Tensor>,
    ) -> Result<Self> {
        let has_head = tensors.contains_key(HEAD);
        let mut take = |name: &str, shape: &[usize]| {
            // A model with a head saves the rest under this prefix.
            let tensor = tensors.remove(name);
            let tensor = tensor.or_else(|| tensors.remove(&format!("transformer.{name}")));
            let tensor = tensor.ok_or_else(|| format!("the model lacks the tensor {name:?}"))?;
            if tensor.shape() != shape {
                let found = tensor.shape();
                return Err(format!("the tensor {name:?} is {found:?}, not {shape:?}").into());
            }
            Ok(tensor.elements()?)
        };
        let mut weights = Self::gather(config, &mut take)?;
        if has_head || !config.is_tied {
            weights.head = take(HEAD, &[config.vocabulary, config.width])?;
        }
        // Older versions of transformers save the causal mask, which the kernels build in.
        let is_mask = |name: &str| name.ends_with(".attn.bias") || name.ends_with(".masked_bias");
        if let Some(name) = tensors.keys().find(|name| !is_mask(name)) {
            return Err(format!(
                "the tensor {name:?} has no place in the GPT-2 of config.json, whose n_layer is {}",
                config.layers
            )
            .into());
        }
        if has_head
            && config.is_tied
            && stream.download(&weights.head)? != stream.download(&weights.of_token)?
        {
            return Err(format!(
                "{HEAD:?} differs from \"wte.weight\", to which config.json ties it; to use it, set \
                 tie_word_embeddings to false"
            )
            .into());
        }
        Ok(weights)
    }

    pub(crate) fn seeded(stream: &Stream, arena: &Arena, config: Config) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(1);
        Self::gather(config, |name, shape| {
            let mean = if name.contains("ln_") && name.ends_with("weight") { 1.0 } else { 0.0 };
            let values =
                (0..shape.iter().product()).map(|_: usize| mean + (random.f32() - 0.5) / 8.0);
            Ok(stream.upload_in(arena, &Vec::from_iter(values))?.freeze()?)
        })
    }

    fn gather(
        config: Config,
        mut tensor: impl FnMut(&str, &[usize]) -> Result<Frozen<f32>>,
    ) -> Result<Self> {
        let Config { width, inner, .. } = config;
        let of_token = tensor("wte.weight", &[config.vocabulary, width])?;
        let of_position = tensor("wpe.weight", &[config.positions, width])?;
        let mut affine = |name: String, shape: &[usize]| -> Result<Affine> {
            let weight = tensor(&format!("{name}.weight"), shape)?;
            Ok(Affine { weight, bias: tensor(&format!("{name}.bias"), &shape[shape.len() - 1..])? })
        };
        let layers = (0..config.layers).map(|index| {
            Ok(Layer {
                attention_norm: affine(format!("h.{index}.ln_1"), &[width])?,
                attention_in: affine(format!("h.{index}.attn.c_attn"), &[width, 3 * width])?,
                attention_out: affine(format!("h.{index}.attn.c_proj"), &[width, width])?,
                feed_norm: affine(format!("h.{index}.ln_2"), &[width])?,
                feed_in: affine(format!("h.{index}.mlp.c_fc"), &[width, inner])?,
                feed_out: affine(format!("h.{index}.mlp.c_proj"), &[inner, width])?,
            })
        });
        let layers = layers.collect::<Result<_>>()?;
        let last_norm = affine("ln_f".into(), &[width])?;
        Ok(Self { config, head: of_token.clone(), of_token, of_position, layers, last_norm })
    }
}
