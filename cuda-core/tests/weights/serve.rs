//! The `serve` example, on a small checkpoint.

#[path = "../../examples/serve/main.rs"]
#[expect(dead_code, reason = "it is a program's root")]
mod example;

use std::fs;
use std::path::Path;

use clap::Parser;
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Rig, isolated, rig};
use rstest::rstest;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::TempDir;

use self::example::config::Config;
use self::example::prompts;
use crate::assert_says;

const CONFIG: &str = r#"{"n_layer": 1, "n_head": 2, "n_embd": 8, "n_positions": 16, "vocab_size": 50, "n_inner": null}"#;

const UNTIED: &str = r#""tie_word_embeddings": false"#;

fn config_with(member: &str) -> String {
    CONFIG.replace('}', &format!(", {member}}}"))
}

type Tensors = Vec<(String, Dtype, Vec<usize>)>;

fn tensors() -> Tensors {
    let affine: [(_, &[usize]); 7] = [
        ("h.0.ln_1", &[8]),
        ("h.0.attn.c_attn", &[8, 24]),
        ("h.0.attn.c_proj", &[8, 8]),
        ("h.0.ln_2", &[8]),
        ("h.0.mlp.c_fc", &[8, 32]),
        ("h.0.mlp.c_proj", &[32, 8]),
        ("ln_f", &[8]),
    ];
    let mut all = vec![("wte.weight".into(), vec![50, 8]), ("wpe.weight".into(), vec![16, 8])];
    for (name, shape) in affine {
        all.push((format!("{name}.weight"), shape.to_vec()));
        all.push((format!("{name}.bias"), vec![shape[shape.len() - 1]]));
    }
    all.into_iter().map(|(name, shape)| (name, Dtype::F32, shape)).collect()
}

/// A folder with a checkpoint, and with requests in `requests`.
fn folder_of(tensors: &Tensors) -> TempDir {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let values = Vec::from_iter((0..500).map(|_| random.f32() - 0.5));
    let views = tensors.iter().zip(0..).map(|((name, dtype, shape), start)| {
        let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let data = &bytemuck::cast_slice(&values[start..])[..bytes];
        (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    let weights = safetensors::serialize(views, None).unwrap();
    fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    fs::write(folder.path().join("config.json"), CONFIG).unwrap();
    fs::write(folder.path().join("requests"), "1 2 3\n4\n5 6\n1 2 3\n").unwrap();
    folder
}

/// Gives its output or its error. `@` stands for the folder.
fn run(rig: &Rig, folder: &TempDir, arguments: &str) -> Result<String, String> {
    let words = format!("serve --new-tokens 3 {arguments}");
    let words = words.split(' ').map(|word| word.replace('@', folder.path().to_str().unwrap()));
    let (options, mut output) = (example::Options::parse_from(words), Vec::new());
    example::run(&options, rig, &mut output).map_err(|error| error.to_string())?;
    Ok(String::from_utf8(output).unwrap())
}

fn simulated() -> Rig {
    Rig::simulated(Machine::new())
}

#[test]
fn on_the_simulator_it_sleeps_between_rounds_and_claims_no_results() {
    let output = run(&simulated(), &folder_of(&tensors()), "--count 7 --batch 3").unwrap();
    let labels = ["\"weights\"", "\"KV cache\"", "\"temporaries\""];
    assert_says(&output, &["no results", "round 1: 7 requests", "round 2: 7 requests"]);
    assert_says(&output, &[&labels[..], &["asleep: 0 B in use"]].concat());
    assert!(!output.contains("a second"), "{output}");
    let asleep = output.split("\n\n").find(|part| part.starts_with("asleep")).unwrap();
    assert!(!asleep.contains("graph"), "{asleep}");
}

#[test]
fn a_batch_that_is_not_full_may_be_the_first_after_a_sleep() {
    let arguments = "--model @ --count 1 --batch 3 --workers 1";
    let output = run(&simulated(), &folder_of(&tensors()), arguments).unwrap();
    assert_says(&output, &["round 2: 1 request"]);
}

#[test]
fn equal_prompts_get_equal_logits_before_and_after_a_sleep() {
    isolated(|| {
        let (rig, folder) = (rig(), folder_of(&tensors()));
        let arguments = "--model @ --requests @/requests --batch 2 --logits @/logits";
        let output = match run(&rig, &folder, arguments) {
            Err(error) if error.contains("no usable") || error.contains("cuBLAS was not found") => {
                return cuda_test_utils::skip(error);
            }
            output => output.unwrap(),
        };
        assert_says(&output, &["round 2: 4 requests"]);
        if rig.machine().is_some() {
            return assert!(!folder.path().join("logits").exists());
        }
        let logits: Vec<f32> =
            bytemuck::pod_collect_to_vec(&fs::read(folder.path().join("logits")).unwrap());
        let rows = Vec::from_iter(logits.chunks(50));
        let agree =
            |a: usize, b: usize| rows[a].iter().zip(rows[b]).all(|(a, b)| (a - b).abs() < 1e-3);
        assert!(rows.len() == 8 && agree(0, 3) && !agree(0, 1), "{rows:?}");
        assert!((0..4).all(|row| agree(row, row + 4)), "{rows:?}");
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_server_attaches_to_a_holders_weights_and_needs_no_file() {
    let rig = simulated();
    let folder = folder_of(&tensors());
    let attach = || run(&rig, &folder, "--model @ --attach @/socket --count 2 --batch 2");
    assert_says(attach().unwrap_err(), &["socket", "--hold"]);
    std::thread::scope(|scope| {
        let holder = scope.spawn(|| run(&rig, &folder, "--model @ --hold @/socket --clients 1"));
        while !folder.path().join("socket").exists() && !holder.is_finished() {
            std::thread::yield_now();
        }
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        // The socket exists just before it listens.
        let output = std::iter::repeat_with(attach)
            .find(|outcome| !outcome.as_ref().is_err_and(|error| error.contains("refused")));
        assert_says(output.unwrap().unwrap(), &["imported weights", "round 2: 2 requests"]);
        assert_says(holder.join().unwrap().unwrap(), &["holding 16 tensors"]);
    });
}

#[test]
fn memory_and_addresses_stay_flat_from_round_to_round() {
    let arguments = "--model @ --count 12 --batch 2 --workers 1 --rounds 4";
    let output = run(&simulated(), &folder_of(&tensors()), arguments).unwrap();
    for start in ["memory:", "addresses:"] {
        let lines = Vec::from_iter(output.lines().filter(|line| line.starts_with(start)));
        assert_eq!(lines[1..], [lines[1]; 3], "{output}");
    }
}

#[test]
fn a_model_that_was_saved_with_its_head_loads() {
    let mut tensors = tensors();
    tensors.iter_mut().for_each(|(name, ..)| name.insert_str(0, "transformer."));
    tensors.push(("lm_head.weight".into(), Dtype::F32, vec![50, 8]));
    // Older saves have the causal mask.
    tensors.push(("transformer.h.0.attn.bias".into(), Dtype::U8, vec![1, 1, 16, 16]));
    let folder = folder_of(&tensors);
    let error = run(&simulated(), &folder, "--model @").unwrap_err();
    assert_says(error, &["\"lm_head.weight\" differs", "tie_word_embeddings"]);

    fs::write(folder.path().join("config.json"), config_with(UNTIED)).unwrap();
    let output = run(&simulated(), &folder, "--model @ --count 1 --batch 1");
    assert_says(output.unwrap(), &["round 2: 1 requests"]);
}

#[test]
fn a_tied_head_may_be_saved_as_a_copy() {
    let folder = folder_of(&tensors());
    let path = folder.path().join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let saved = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let head = ("lm_head.weight", saved.tensor("wte.weight").unwrap());
    fs::write(path, safetensors::serialize(saved.iter().chain([head]), None).unwrap()).unwrap();
    let output = run(&simulated(), &folder, "--model @ --count 1 --batch 1");
    assert_says(output.unwrap(), &["round 2: 1 requests"]);
}

#[test]
fn an_untied_model_needs_its_head() {
    let folder = folder_of(&tensors());
    fs::write(folder.path().join("config.json"), config_with(UNTIED)).unwrap();
    assert_says(run(&simulated(), &folder, "--model @").unwrap_err(), &["lacks", "lm_head.weight"]);
}

#[test]
fn sizes_are_read_under_either_name() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = r#"{"num_hidden_layers": 3, "num_attention_heads": 4, "hidden_size": 48, "n_embd": 48,
        "max_position_embeddings": 20, "activation_function": "gelu_pytorch_tanh", "pruned_heads": {},
        "architectures": ["GPT2LMHeadModel"], "attn_pdrop": 0.1, "reorder_and_upcast_attn": true}"#;
    fs::write(&file, text).unwrap();
    let config = Config::read(file.path()).unwrap();
    assert_eq!([config.layers, config.heads, config.width, config.positions], [3, 4, 48, 20]);
}

#[rstest]
#[case::missing(|all: &mut Tensors| drop(all.pop()), &["lacks", "\"ln_f.bias\""])]
#[case::misshapen(|all: &mut Tensors| all[1].2 = vec![8, 16], &["\"wpe.weight\"", "[8, 16]"])]
#[case::half(|all: &mut Tensors| all[0].1 = Dtype::F16, &["\"wte.weight\"", "F16"])]
#[case::head(
    |all: &mut Tensors| all.push(("lm_head.weight".into(), Dtype::F32, vec![2, 8])),
    &["\"lm_head.weight\""]
)]
#[case::deeper(
    |all: &mut Tensors| all.push(("h.1.ln_1.bias".into(), Dtype::F32, vec![8])),
    &["\"h.1.ln_1.bias\"", "n_layer is 1"]
)]
#[case::another_part(
    |all: &mut Tensors| all.push(("lm_head.bias".into(), Dtype::F32, vec![50])),
    &["\"lm_head.bias\""]
)]
#[case::under_both_names(
    |all: &mut Tensors| all.push(("transformer.ln_f.bias".into(), Dtype::F32, vec![8])),
    &["\"transformer.ln_f.bias\""]
)]
fn an_unsupported_tensor_is_named(#[case] damage: fn(&mut Tensors), #[case] words: &[&str]) {
    let mut tensors = tensors();
    damage(&mut tensors);
    assert_says(run(&simulated(), &folder_of(&tensors), "--model @").unwrap_err(), words);
}

#[test]
fn a_truncated_checkpoint_names_the_tensor() {
    let folder = folder_of(&tensors());
    let file =
        fs::File::options().write(true).open(folder.path().join("model.safetensors")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    let error = run(&simulated(), &folder, "--model @").unwrap_err();
    assert_says(error, &["\"wte.weight\"", "truncated"]);
}

#[rstest]
#[case("config.json", "{", "config.json: it is not JSON")]
#[case("config.json", "[]", "expected a JSON object")]
#[case("config.json", r#"{"model_type": "llama"}"#, "model_type is \"llama\"")]
#[case("config.json", r#"{"n_layer": 1.5}"#, "n_layer is 1.5")]
#[case("config.json", r#"{"n_head": null}"#, "n_head is null")]
#[case("config.json", r#"{"n_head": 0}"#, "n_head is 0")]
#[case("config.json", r#"{"n_head": 5}"#, "no multiple of n_head")]
#[case("config.json", r#"{"n_embd": "wide"}"#, "n_embd is \"wide\"")]
#[case("config.json", r#"{"n_positions": 100000}"#, "n_positions")]
#[case("config.json", r#"{"n_head": 2, "num_attention_heads": 4}"#, "num_attention_heads is 4")]
#[case("config.json", r#"{"n_head": 2, "n_head": 4}"#, "n_head is given twice")]
#[case("config.json", r#"{"layer_norm_epsilon": -1}"#, "layer_norm_epsilon is -1")]
#[case("config.json", r#"{"activation_function": "gelu"}"#, "activation_function is \"gelu\"")]
#[case("config.json", r#"{"add_cross_attention": true}"#, "add_cross_attention is true")]
#[case("config.json", r#"{"pruned_heads": {"0": [1]}}"#, "pruned_heads is")]
#[case("config.json", r#"{"is_causal": false}"#, "is_causal is false")]
#[case("config.json", r#"{"auto_map": {"AutoModel": "own.Model"}}"#, "auto_map is")]
#[case("config.json", r#"{"quantization_config": {"bits": 4}}"#, "quantization_config is")]
#[case("config.json", r#"{"architectures": ["GPT2ForTokenClassification"]}"#, "architectures is")]
#[case("config.json", r#"{"tie_word_embeddings": "no"}"#, "tie_word_embeddings is \"no\"")]
#[case("requests", "1\n[2, 3,\n4", "requests:2: this [ is never closed")]
#[case("requests", "1, 2]", "requests:1: this ] closes nothing")]
#[case("requests", "[1, [2, 3]]", "outside a prompt's brackets")]
#[case("requests", "[1, 2] 3", "outside a prompt's brackets")]
#[case("requests", "[[[1]]]", "more than two deep")]
#[case("requests", "[1]\n[]", "requests:2: the prompt is empty")]
#[case("requests", "[1 2 ...\n 3]", "\"...\" is not a token id")]
#[case("requests", "1, 2,\n3, 4", "requests:1: the line ends with a comma")]
#[case("requests", "1,024", "\"024\" is not a token id")]
#[case("requests", "[1 2 3 4 5 6 7\n8 9 1 2 3 4 5]", "requests:1: the prompt has 14 tokens")]
#[case("requests", "\n# none\n", "holds no request")]
#[case("requests", "1\r\n2 50", "requests:2: \"50\" is not a token id below 50")]
#[case("requests", "1\r2\rhello", "requests:3: \"hello\"")]
#[case("requests", "\"1,024\",2", "is not a token id")]
#[case("requests", "1 024;2", "\"1 024\" is not a token id")]
#[case("requests", "1,,2", "\"\" is not a token id")]
#[case("requests", "#N/A,2", "\"#N/A\" is not a token id")]
#[case("requests", "1 2 3 4 5 6 7 8 9 1 2 3 4 5", "14 tokens, but there is room for 13")]
fn a_bad_file_is_refused_with_its_cause(
    #[case] file: &str,
    #[case] text: &str,
    #[case] cause: &str,
) {
    let folder = folder_of(&tensors());
    fs::write(folder.path().join(file), text).unwrap();
    let error = run(&simulated(), &folder, "--model @ --requests @/requests").unwrap_err();
    assert_says(error, &[cause]);
}

#[rstest]
#[case(b"\xef\xbb\xbf1, \"2\",3.0,,\r\n\r\n[4]  # short\r\n")]
#[case(b"\xff\xfe1\0 \x002\0\t\x003\0\r\0\n\x004\0")]
#[case(b"1,2,3\n4,,\n")]
#[case(b"[1, 2,  # wrapped\n 3]\n[4]")]
#[case(b"[1 2\n 3]\n4")]
#[case(b"[1, 2, 3], [4]")]
#[case(b"[[1, 2, 3], [4]]")]
#[case(b"[\n  [\n    1,\n    2,\n    3\n  ],\n  [\n    4\n  ]\n]\n")]
fn requests_are_read_as_editors_save_them(#[case] bytes: &[u8]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let read = prompts::read(file.path(), 3, &Config::TINY);
    assert_eq!(read.unwrap(), [&[1, 2, 3][..], &[4]]);
}

#[cfg(target_os = "linux")]
#[rstest]
#[case::requests(256 << 20, |path: &Path| prompts::read(path, 3, &Config::TINY).map(drop))]
#[case::config(1 << 20, |path: &Path| Config::read(path).map(drop))]
fn a_pipe_is_read_no_further_than_the_limit(
    #[case] limit: usize,
    #[case] read: fn(&Path) -> Result<(), Box<dyn std::error::Error + Send + Sync>>,
) {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    let (reader, mut writer) = std::io::pipe().unwrap();
    let feeder = std::thread::spawn(move || {
        let blanks = vec![b' '; limit / 4];
        writer.write_all(b"{}")?;
        (0..6).try_for_each(|_| writer.write_all(&blanks))
    });
    let outcome = read(format!("/proc/self/fd/{}", reader.as_raw_fd()).as_ref());
    drop(reader);
    assert!(feeder.join().unwrap().is_err(), "all of it was read");
    assert_says(outcome.unwrap_err(), &["past the limit"]);
}
