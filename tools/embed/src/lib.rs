#![doc = include_str!("../README.md")]

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::{env, fs};

use proc_macro::TokenStream;

/// An `Option<(&[u8], u64)>`: the library and its hash. It is `None` in a build that links nothing,
/// and for a target without shared libraries.
#[proc_macro]
pub fn hook_library(_: TokenStream) -> TokenStream {
    embed().unwrap_or_else(|| "None".to_owned()).parse().expect("it is an expression")
}

fn embed() -> Option<String> {
    let arguments = Vec::from_iter(env::args_os().filter_map(|it| it.into_string().ok()));
    let archive = arguments.iter().find_map(|argument| {
        argument.strip_prefix("ferrule_hook=").filter(|path| path.ends_with(".rlib"))
    })?;
    let library = fs::canonicalize(Path::new(archive).with_extension("so")).ok()?;
    let mut hasher = DefaultHasher::new();
    hasher.write(&fs::read(&library).ok()?);
    Some(format!("Some((include_bytes!({:?}), {}))", library.to_str()?, hasher.finish()))
}
