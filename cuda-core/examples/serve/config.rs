//! The shape of a model.

use std::fmt;
use std::path::Path;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::{Map, Value, json};

use super::{Result, text};

const MOST_BYTES: u64 = 1 << 20;
/// A head's query and its scores share the 48 KiB of shared memory that every block may have.
const MOST_SHARED_FLOATS: usize = 10_000;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Config {
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) width: usize,
    /// Of the feed-forward network.
    pub(crate) inner: usize,
    pub(crate) positions: usize,
    pub(crate) vocabulary: usize,
    pub(crate) epsilon: f64,
    /// Whether the head is the table of tokens.
    pub(crate) is_tied: bool,
}

impl Config {
    pub(crate) const GPT2: Self = Self {
        layers: 12,
        heads: 12,
        width: 768,
        inner: 3072,
        positions: 1024,
        vocabulary: 50257,
        epsilon: 1e-5,
        is_tied: true,
    };
    pub(crate) const TINY: Self =
        Self { layers: 2, heads: 4, width: 64, inner: 256, vocabulary: 1000, ..Self::GPT2 };

    /// Reads a `config.json` of transformers. What it leaves out is as in GPT-2.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::parse(path).map_err(|error| format!("{}: {error}", path.display()).into())
    }

    fn parse(path: &Path) -> Result<Self> {
        let settings: Settings =
            serde_json::from_str(&text::read(path, MOST_BYTES)?).map_err(|error| {
                match error.is_data() {
                    true => error.to_string(),
                    false => format!("it is not JSON: {error}"),
                }
            })?;
        settings.check_maths()?;
        let usual = Self::GPT2;
        let width = settings.size(&["n_embd", "hidden_size"], usual.width)?;
        let as_epsilon = |value: &Value| value.as_f64().filter(|it| (0.0..1.0).contains(it));
        let epsilon =
            settings.get(&["layer_norm_epsilon"], as_epsilon, "a number from 0 to below 1")?;
        let is_tied = settings.get(&["tie_word_embeddings"], Value::as_bool, "true or false")?;
        let config = Self {
            layers: settings.size(&["n_layer", "num_hidden_layers"], usual.layers)?,
            heads: settings.size(&["n_head", "num_attention_heads"], usual.heads)?,
            width,
            inner: settings.size(&["n_inner"], 4 * width)?,
            positions: settings
                .size(&["n_positions", "max_position_embeddings"], usual.positions)?,
            vocabulary: settings.size(&["vocab_size"], usual.vocabulary)?,
            epsilon: epsilon.unwrap_or(usual.epsilon),
            is_tied: is_tied.unwrap_or(usual.is_tied),
        };
        if !width.is_multiple_of(config.heads) {
            return Err(
                format!("n_embd, {width}, is no multiple of n_head, {}", config.heads).into()
            );
        }
        if config.shared_floats() > MOST_SHARED_FLOATS {
            return Err(
                format!("n_positions and a head's size are past {MOST_SHARED_FLOATS}").into()
            );
        }
        Ok(config)
    }

    /// What `attend` keeps in shared memory.
    pub(crate) fn shared_floats(&self) -> usize {
        self.width / self.heads + self.positions
    }

    /// The keys and values of one token.
    pub(crate) fn cached_floats(&self) -> usize {
        2 * self.layers * self.width
    }
}

/// The members of a `config.json`, each given once.
#[derive(Default)]
struct Settings(Map<String, Value>);

impl Settings {
    /// Refuses each setting with which transformers would compute something else than the kernels.
    fn check_maths(&self) -> Result<()> {
        let supported = [
            ("model_type", vec![json!("gpt2")]),
            ("architectures", vec![json!(["GPT2LMHeadModel"]), json!(["GPT2Model"]), Value::Null]),
            // These are three spellings of one formula.
            (
                "activation_function",
                vec![json!("gelu_new"), json!("gelu_fast"), json!("gelu_pytorch_tanh")],
            ),
            ("scale_attn_weights", vec![json!(true)]),
            ("scale_attn_by_inverse_layer_idx", vec![json!(false)]),
            ("add_cross_attention", vec![json!(false)]),
            ("is_encoder_decoder", vec![json!(false)]),
            ("is_causal", vec![json!(true)]),
            ("pruned_heads", vec![json!({}), Value::Null]),
            ("quantization_config", vec![Value::Null]),
            // This names the model's own code.
            ("auto_map", vec![Value::Null]),
        ];
        for (key, values) in supported {
            if let Some(other) = self.0.get(key).filter(|given| !values.contains(given)) {
                let values = Vec::from_iter(values.iter().map(Value::to_string)).join(" or ");
                return Err(format!("{key} is {other}, and only {values} is supported").into());
            }
        }
        Ok(())
    }

    /// The value under any of `keys`, which are names of one setting.
    fn get<T: PartialEq>(
        &self,
        keys: &[&str],
        convert: impl Fn(&Value) -> Option<T>,
        expected: &str,
    ) -> Result<Option<T>> {
        let mut found = None;
        for &key in keys {
            // Only this one has a meaning for null: its default.
            let is_set = |given: &&Value| !(key == "n_inner" && given.is_null());
            let Some(given) = self.0.get(key).filter(is_set) else { continue };
            let value = convert(given)
                .ok_or_else(|| format!("{key} is {given}, but must be {expected}"))?;
            if found.is_some_and(|earlier| earlier != value) {
                let (first, other) = (keys[0], &self.0[keys[0]]);
                return Err(format!("{key} is {given}, but {first} is {other}; remove one").into());
            }
            found = Some(value);
        }
        Ok(found)
    }

    fn size(&self, keys: &[&str], usual: usize) -> Result<usize> {
        let is_size = |number: &f64| (1.0..=1e7).contains(number) && number.fract() == 0.0;
        let as_size = |value: &Value| value.as_f64().filter(is_size).map(|size| size as usize);
        Ok(self.get(keys, as_size, "a whole number from 1 to 10000000")?.unwrap_or(usual))
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Settings {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = object.next_entry::<String, Value>()? {
            if self.0.insert(key.clone(), value.clone()).is_some_and(|earlier| earlier != value) {
                return Err(de::Error::custom(format!("{key} is given twice")));
            }
        }
        Ok(self)
    }
}
