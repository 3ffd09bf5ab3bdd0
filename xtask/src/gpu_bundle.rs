//! `cargo xtask gpu-bundle`: everything that should run on real hardware, in one folder.

use std::env::consts::DLL_SUFFIX;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use serde_json::Value;

use crate::workspace::{self, items, text};

const MIB: u64 = 1 << 20;
/// A larger bundle is compressed.
const LARGE: u64 = 56 * MIB;
/// Copied as they are, where they exist.
const DATA: [&str; 3] = ["traces", "ci/peers", "ci/pytorch"];
/// Test targets whose names begin so need cargo or the checkout, and have no use for a GPU.
const HOST_ONLY_TESTS: [&str; 3] = ["compile_fail", "lint", "host_only"];

#[derive(Args)]
pub(crate) struct Options {
    /// Build only these parts.
    #[arg(long, value_enum, value_delimiter = ',')]
    only: Vec<Part>,
    /// Take the examples unoptimised from the suite's build, which is quicker.
    #[arg(long)]
    dev_examples: bool,
    /// Build only programs whose names contain one of these. Tests are named LAYER-TARGET.
    names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Tests,
    Examples,
    Bench,
}

impl Part {
    fn folder(self) -> &'static str {
        match self {
            Self::Tests => "tests",
            Self::Examples => "examples",
            Self::Bench => "benches",
        }
    }
}

/// A cargo target that belongs in the bundle.
#[derive(Debug)]
struct Program {
    part: Part,
    /// Its name in the bundle.
    name: String,
    /// The cargo option that builds it.
    selector: String,
    source: String,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut programs = programs()?;
    programs.retain(|program| options.wants(program));
    ensure!(!programs.is_empty(), "no test, example or benchmark matches");

    // Assembled aside, so that a failed build leaves the last bundle as it was.
    let target = workspace::root().join("target");
    fs::create_dir_all(&target)?;
    let staging = tempfile::tempdir_in(&target)?;
    let draft = staging.path().join("bundle");
    for part in Part::value_variants() {
        fs::create_dir_all(draft.join(part.folder()))?;
    }
    // Each choice of packages gives its own features. The suite's lets its build be used as it is.
    let of = |part| programs.iter().filter(move |program| program.part == part);
    build(&["test", "--no-run", "--workspace"], of(Part::Tests), &draft)?;
    let release = ["build", "--release", "--package=ferrule-cuda-core"];
    if options.dev_examples {
        build(&["build", "--workspace"], of(Part::Examples), &draft)?;
        build(&release, of(Part::Bench), &draft)?;
    } else {
        build(&release, of(Part::Examples).chain(of(Part::Bench)), &draft)?;
    }
    for folder in DATA.into_iter().filter(|folder| workspace::root().join(folder).is_dir()) {
        workspace::copy_sources(&workspace::root().join(folder), &draft.join(folder))?;
    }
    workspace::copy_sources(&workspace::root().join("ci/gpu-bundle"), &draft)?;
    if size_of_folder(&draft)? >= LARGE {
        compress_programs(&draft)?;
    }
    let mebibytes = size_of_folder(&draft)? as f64 / MIB as f64;

    let bundle = target.join("gpu-bundle");
    if bundle.exists() {
        fs::remove_dir_all(&bundle)?;
    }
    fs::rename(&draft, &bundle)?;
    println!("{}: {} programs, {mebibytes:.1} MiB", bundle.display(), programs.len());
    Ok(())
}

impl Options {
    fn wants(&self, program: &Program) -> bool {
        (self.only.is_empty() || self.only.contains(&program.part))
            && (self.names.is_empty() || self.names.iter().any(|name| program.name.contains(name)))
    }
}

fn programs() -> Result<Vec<Program>> {
    let arguments = ["metadata", "--no-deps", "--format-version=1"];
    let metadata: Value =
        serde_json::from_str(&workspace::output(workspace::cargo().args(arguments))?)?;
    let mut programs = Vec::new();
    for package in items(&metadata["packages"]) {
        if let Some(layer) = text(&package["name"]).strip_prefix("ferrule-cuda-") {
            programs.extend(items(&package["targets"]).filter_map(|target| program(layer, target)));
        }
    }
    Ok(programs)
}

fn program(layer: &str, target: &Value) -> Option<Program> {
    let (name, source) = (text(&target["name"]), text(&target["src_path"]));
    let (part, name, selector) = match text(&target["kind"][0]) {
        "lib" => (Part::Tests, format!("{layer}-unit"), "--lib".to_owned()),
        "test" if HOST_ONLY_TESTS.iter().any(|prefix| name.starts_with(prefix)) => {
            eprintln!("leaving out {layer}-{name}, which needs cargo or the checkout");
            return None;
        }
        "test" => (Part::Tests, format!("{layer}-{name}"), format!("--test={name}")),
        "example" => (Part::Examples, name.to_owned(), format!("--example={name}")),
        "bench" => (Part::Bench, name.to_owned(), format!("--bench={name}")),
        _ => return None,
    };
    Some(Program { part, name, selector, source: source.to_owned() })
}

fn build<'a>(
    command: &[&str],
    programs: impl Iterator<Item = &'a Program>,
    bundle: &Path,
) -> Result<()> {
    let programs = Vec::from_iter(programs);
    let mut selectors: Vec<_> = programs.iter().map(|program| &program.selector).collect();
    selectors.sort();
    selectors.dedup();
    if selectors.is_empty() {
        return Ok(());
    }
    let messages = workspace::build_messages(workspace::cargo().args(command).args(selectors))?;
    for program in programs {
        let (built, name) = artifact(program, &messages)
            .with_context(|| format!("cargo built nothing for {}", program.name))?;
        let stripped = bundle.join(program.part.folder()).join(name);
        workspace::run(Command::new("strip").arg("-o").arg(stripped).arg(built))?;
    }
    Ok(())
}

/// The file that cargo built for `program`, and its name in the bundle.
fn artifact(program: &Program, messages: &[Value]) -> Option<(PathBuf, PathBuf)> {
    let mut own = messages.iter().filter(|message| message["target"]["src_path"] == program.source);
    own.find_map(|message| match message["executable"].as_str() {
        Some(path) => Some((path.into(), program.name.as_str().into())),
        None => {
            let library =
                items(&message["filenames"]).map(text).find(|f| f.ends_with(DLL_SUFFIX))?;
            Some((library.into(), Path::new(library).file_name()?.into()))
        }
    })
}

/// The programs share most of their code, so a dictionary that spans two of them pays well.
fn compress_programs(bundle: &Path) -> Result<()> {
    let folders = Part::value_variants().iter().map(|part| part.folder());
    workspace::run(
        Command::new("tar")
            .current_dir(bundle)
            .env("XZ_OPT", "--threads=1 --x86 --lzma2=preset=1,dict=32MiB")
            .args(["--create", "--xz", "--sort=name", "--remove-files", "--file=programs.tar.xz"])
            .args(folders),
    )
}

fn size_of_folder(folder: &Path) -> Result<u64> {
    fs::read_dir(folder)?.try_fold(0, |total, entry| {
        let path = entry?.path();
        Ok(total + if path.is_dir() { size_of_folder(&path)? } else { path.metadata()?.len() })
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn target(kind: &str, name: &str) -> Value {
        json!({ "kind": [kind], "name": name, "src_path": format!("{name}.rs") })
    }

    #[test]
    fn tests_are_named_for_their_layer_and_host_only_ones_are_left_out() {
        let name = |kind, name| program("core", &target(kind, name)).map(|program| program.name);
        assert_eq!(name("test", "pools").as_deref(), Some("core-pools"));
        assert_eq!(name("lib", "cuda_core").as_deref(), Some("core-unit"));
        assert_eq!(name("example", "tour").as_deref(), Some("tour"));
        assert_eq!(name("test", "compile_fail"), None);
    }

    #[test]
    fn a_shared_library_example_keeps_its_file_name() {
        let target = target("example", "plugin");
        let file = format!("libplugin{DLL_SUFFIX}");
        let message = json!({ "target": target, "filenames": [format!("out/{file}")] });
        let (_, name) = artifact(&program("core", &target).unwrap(), &[message]).unwrap();
        assert_eq!(name, Path::new(&file));
    }
}
