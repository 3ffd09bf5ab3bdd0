//! `cargo xtask compatibility`: the code in each released manual works on today's libraries.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::workspace::{self, items, text};

/// The crates that a manual's code names.
const LIBRARIES: [&str; 7] =
    ["cuda_sys", "cuda_driver", "cuda_core", "cuda_test_utils", "ferrule_hook", "cudarc", "rstest"];
const SIMULATED_DRIVER: &str = "simulated_libcuda";

/// A block of Rust in a page.
#[derive(Debug, PartialEq)]
struct Block {
    /// Such as `rust,no_run`.
    fence: String,
    code: String,
}

/// By the page and line of their opening fences, as in `docs/flags.md:6`.
type ByPlace<T> = BTreeMap<String, T>;

pub(crate) fn run() -> Result<()> {
    let releases = entries(&read("ci/releases.txt")?);
    ensure!(!releases.is_empty(), "ci/releases.txt names no commit");
    let libraries = Libraries::build()?;
    releases.keys().try_for_each(|commit| check_release(commit, &libraries))
}

fn check_release(commit: &str, libraries: &Libraries) -> Result<()> {
    let mut blocks = released_blocks(commit)?;
    let [calls, breaks] = ["calls", "breaks"].map(|it| format!("ci/released/{commit}/{it}.txt"));
    for (place, body) in entries(&read(&calls)?) {
        blocks
            .get_mut(&place)
            .with_context(|| format!("{calls}: no block at {place}"))?
            .call(&body);
    }

    // The list must be exact: a block that is listed in vain could hide a later break.
    let changelog = one_line(&read("CHANGELOG.md")?);
    for (place, words) in entries(&read(&breaks)?) {
        let block =
            blocks.remove(&place).with_context(|| format!("{breaks}: no block at {place}"))?;
        ensure!(
            !words.is_empty() && changelog.contains(&one_line(&words)),
            "{breaks}: follow {place} with words of its entry in CHANGELOG.md"
        );
        let (passed, _) = libraries.test(&[(place.clone(), block)].into())?;
        ensure!(!passed, "{breaks}: {place} works, so take it off the list");
        println!("{commit} {place} is broken as listed: {words}");
    }

    let (passed, output) = libraries.test(&blocks)?;
    ensure!(
        passed,
        "{output}\nThe manual of {commit} no longer works. Mend the libraries, or give the upgrade \
         step in CHANGELOG.md and list each broken block in {breaks}"
    );
    let ran = blocks.values().filter(|block| !block.fence.contains("no_run")).count();
    println!("{commit}: {} blocks of the manual were built, and {ran} of them run", blocks.len());
    Ok(())
}

fn read(path: &str) -> Result<String> {
    fs::read_to_string(workspace::root().join(path)).with_context(|| format!("cannot read {path}"))
}

fn one_line(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// An entry is a word, then the rest of its line and the indented lines below. `#` starts a comment.
fn entries(list: &str) -> ByPlace<String> {
    let mut entries: Vec<(String, String)> = Vec::new();
    for line in list.lines().filter(|line| !line.starts_with('#') && !line.trim().is_empty()) {
        match (line.split_once(' ').unwrap_or((line, "")), entries.last_mut()) {
            (("", _), Some((_, rest))) => *rest += &format!("\n{line}"),
            ((word, rest), _) => entries.push((word.to_owned(), rest.to_owned())),
        }
    }
    entries.into_iter().collect()
}

fn released_blocks(commit: &str) -> Result<ByPlace<Block>> {
    let git = |arguments: &[&str]| {
        workspace::output(Command::new("git").current_dir(workspace::root()).args(arguments))
            .with_context(|| format!("cannot read {commit}; a shallow clone lacks it"))
    };
    let mut blocks = ByPlace::new();
    for path in git(&["ls-tree", "-r", "--name-only", commit])?.lines() {
        if path.ends_with(".md") {
            blocks.extend(blocks_in(path, &git(&["show", &format!("{commit}:{path}")])?));
        }
    }
    ensure!(!blocks.is_empty(), "the manual of {commit} has no Rust code");
    Ok(blocks)
}

fn blocks_in(path: &str, page: &str) -> ByPlace<Block> {
    let (mut blocks, mut lines) = (ByPlace::new(), page.lines().zip(1..));
    while let Some((line, number)) = lines.next() {
        let Some(fence) = line.strip_prefix("```") else { continue };
        let code = lines.by_ref().take_while(|&(line, _)| line != "```");
        let code = code.map(|(line, _)| format!("{line}\n")).collect();
        if fence.starts_with("rust") {
            blocks.insert(format!("{path}:{number}"), Block { fence: fence.to_owned(), code });
        }
    }
    blocks
}

impl Block {
    /// Makes it run, from a `main` with this body, or from its own if there is none.
    fn call(&mut self, body: &str) {
        self.fence = self.fence.replace(",no_run", "");
        if !body.is_empty() {
            self.code += &format!(
                "fn main() -> cuda_core::Result<()> {{
                    let rig = cuda_test_utils::rig();
                    let (device, stream) = (rig.device(), rig.device().new_stream()?);
                    {body}
                    Ok(())
                }}\n"
            );
        }
    }
}

/// The simulator as a shared library.
pub(crate) fn simulated_driver() -> Result<PathBuf> {
    Ok(Libraries::build()?.simulated_driver)
}

/// Today's libraries, as the suite builds them.
struct Libraries {
    rustdoc_arguments: Vec<OsString>,
    simulated_driver: PathBuf,
}

impl Libraries {
    fn build() -> Result<Self> {
        // Any other choice of packages would change their features, and build them all again.
        let arguments = ["test", "--no-run", "--workspace", "--test=hook", "--test=pages"];
        let messages = workspace::build_messages(workspace::cargo().args(arguments))?;
        let file = |name: &str, suffix: &str| {
            let own = messages.iter().filter(|message| message["target"]["name"] == name);
            let mut files = own.flat_map(|message| items(&message["filenames"])).map(text);
            files
                .find(|file| file.ends_with(suffix))
                .with_context(|| format!("{name} is not built"))
        };
        let dependencies = Path::new(file("rstest", ".rlib")?).with_file_name("");
        let mut rustdoc_arguments = vec!["-L".into(), dependencies.into()];
        for name in LIBRARIES {
            rustdoc_arguments.push(format!("--extern={name}={}", file(name, ".rlib")?).into());
        }
        Ok(Self { rustdoc_arguments, simulated_driver: file(SIMULATED_DRIVER, ".so")?.into() })
    }

    /// Runs the blocks as doctests, in an empty folder. Gives whether all passed, and the output.
    fn test(&self, blocks: &ByPlace<Block>) -> Result<(bool, String)> {
        let (scratch, mut source) = (tempfile::tempdir()?, String::new());
        for (place, Block { fence, code }) in blocks {
            let name = place.replace(|it: char| !it.is_alphanumeric(), "_");
            writeln!(source, "#[doc = {:?}] mod {name} {{}}", format!("```{fence}\n{code}```"))?;
        }
        fs::write(scratch.path().join("manual.rs"), source)?;
        // `Device::open` and cudarc find the simulator where they look for the driver.
        let driver = scratch.path().join("libcuda.so.1");
        fs::copy(&self.simulated_driver, &driver)?;
        fs::hard_link(&driver, driver.with_extension(""))?;
        let output = Command::new(env::var_os("RUSTDOC").unwrap_or("rustdoc".into()))
            .current_dir(&scratch)
            .args(["--test", "manual.rs", "--edition=2024", "--test-args=--quiet"])
            .args(&self.rustdoc_arguments)
            .env("CARGO_MANIFEST_DIR", scratch.path())
            .env("CUDA_TEST_DRIVER", "sim")
            .env("LD_LIBRARY_PATH", scratch.path())
            .output()
            .context("cannot start rustdoc")?;
        let printed =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        Ok((output.status.success(), printed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_of_rust_is_known_by_the_line_of_its_fence() {
        let page = "# Title\n```sh\nls\n```\n\n```rust,no_run\nfn f() {}\n```\n";
        let block = Block { fence: "rust,no_run".into(), code: "fn f() {}\n".into() };
        assert_eq!(blocks_in("a.md", page), [("a.md:6".to_owned(), block)].into());
    }

    #[test]
    fn an_entry_goes_on_over_indented_lines() {
        let found = entries("# a.md:1 x\na.md:2\n\nb.md:3 one two\n  three\n");
        let expected = [("a.md:2", ""), ("b.md:3", "one two\n  three")];
        assert_eq!(found, expected.map(|(place, rest)| (place.into(), rest.into())).into());
    }
}
