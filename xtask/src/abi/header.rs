//! Questions put to a real header, through the C compiler.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{wheels, workspace};

const C_WORDS: [&str; 4] = ["sizeof", "_Alignof", "__builtin_offsetof", "0"];

pub(super) struct Header {
    path: PathBuf,
    compiler: cc::Tool,
    /// Each identifier in the header, and its spelling: a tag needs `struct` or `union` before it.
    spellings: HashMap<String, String>,
}

impl Header {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let host = workspace::output(Command::new("rustc").args(["--print", "host-tuple"]))?;
        let compiler = cc::Build::new()
            .host(host.trim())
            .target(host.trim())
            .opt_level(0)
            .debug(false)
            .warnings(false)
            .cargo_metadata(false)
            .std("gnu11")
            .flags(wheels::include_options(path))
            .try_get_compiler()?;
        let mut header = Self { path: path.to_owned(), compiler, spellings: HashMap::new() };
        let text = header.preprocess(&["-dD"])?;
        header.spellings = words(&text).chain(C_WORDS).map(|w| (w.into(), w.into())).collect();
        for (keyword, next) in text.split_whitespace().zip(text.split_whitespace().skip(1)) {
            if matches!(keyword, "struct" | "union")
                && let Some(tag) = words(next).next().filter(|tag| next.starts_with(tag))
            {
                header.spellings.insert(tag.to_owned(), format!("{keyword} {tag}"));
            }
        }
        Ok(header)
    }

    pub(super) fn preprocess(&self, options: &[&str]) -> Result<String> {
        let mut command = self.compiler.to_command();
        workspace::output(command.args(["-E", "-P", "-w", "-xc"]).args(options).arg(&self.path))
    }

    /// The value of each C expression, or `None` where it names something this header lacks.
    pub(super) fn evaluate(
        &self,
        expressions: &[&str],
        scratch: &Path,
    ) -> Result<Vec<Option<i64>>> {
        let (source, probe) = (scratch.join("probe.c"), scratch.join("c-probe"));
        let mut live: Vec<_> = expressions.iter().map(|text| self.spell(text)).collect();
        // A known word may still not be a field of this struct: the compiler says which are not.
        loop {
            fs::write(&source, program(&live))?;
            let mut compile = self.compiler.to_command();
            compile.args(["-w", "-include"]).arg(&self.path).arg("-o").args([&probe, &source]);
            let output =
                compile.env("LC_ALL", "C").output().context("cannot run the C compiler")?;
            if output.status.success() {
                break;
            }
            let errors = String::from_utf8_lossy(&output.stderr);
            let refused: HashSet<usize> = errors.lines().filter_map(refused_line).collect();
            let dropped = refused.iter().filter_map(|line| live.get_mut(line - 1)?.take()).count();
            ensure!(dropped > 0, "cannot build the C probe:\n{errors}");
        }
        let printed = workspace::output(&mut Command::new(probe))?;
        let mut values = printed.lines().map(str::parse);
        let mut next = || Ok(values.next().context("the C probe stopped early")??);
        live.iter().map(|expression| expression.as_ref().map(|_| next()).transpose()).collect()
    }

    /// Puts the keyword before a tag, which follows a bracket. `None` if a word is unknown.
    fn spell(&self, expression: &str) -> Option<String> {
        let spellings: Option<Vec<_>> =
            words(expression).map(|word| Some((word, self.spellings.get(word)?))).collect();
        Some(match spellings?.get(1) {
            Some((word, spelt)) => {
                expression.replacen(&format!("({word}"), &format!("({spelt}"), 1)
            }
            None => expression.to_owned(),
        })
    }
}

pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// Line n of the file `facts` prints expression n.
fn program(expressions: &[Option<String>]) -> String {
    let statement = |expression: &Option<String>| match expression {
        Some(expression) => format!("printf(\"%lld\\n\", (long long)({expression}));\n"),
        None => "\n".to_owned(),
    };
    let body: String = expressions.iter().map(statement).collect();
    format!("#include <stdio.h>\nint main(void) {{\n#line 1 \"facts\"\n{body}}}\n")
}

fn refused_line(diagnostic: &str) -> Option<usize> {
    let (line, rest) = diagnostic.strip_prefix("facts:")?.split_once(':')?;
    rest.contains("error").then(|| line.parse().ok())?
}
