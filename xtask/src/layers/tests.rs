use std::fs;

use anyhow::Result;
use rstest::rstest;

use super::{Source, check};

const ALLOW: &str = "#![allow(unsafe_code)]";

/// What is reported for `files`, in a tree with a good `lib.rs`.
fn report(files: &[(&str, &str)]) -> Result<Vec<String>> {
    let top = tempfile::tempdir()?;
    let root =
        [("lib.rs", "#![deny(unsafe_code)] pub use crate::ext::A;"), ("compile_fail.rs", "")];
    for (path, text) in root.iter().chain(&[("ext/a.rs", ""), ("ext/b.rs", "")]).chain(files) {
        let path = top.path().join(path);
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(path, text)?;
    }
    Ok(check(&Source::read_all(top.path())?).iter().map(ToString::to_string).collect())
}

#[rstest]
#[case("memory/a.rs", "use crate::{base::Error, memory::View, runtime::{self, Stream}};")]
#[case("memory/a.rs", "use super::{*, graph}; use super::super::runtime::Stream;")]
#[case("memory/mod.rs", "mod tests { use super::*; } use super::base::Error;")]
#[case("memory/a/b.rs", "use super::super::View;")]
#[case("memory/mod.rs", "pub(crate) struct A(pub(super) u8, pub(in crate::memory) u8);")]
#[case("memory/a.rs", "extern crate alloc; use alloc::vec; use cuda_driver::Stream;")]
#[case("memory/a.rs", "/// [`crate::Stream`]\nconst A: &str = \"crate::graph\";")]
#[case("memory/a.rs", "#[cfg(doc)] use crate::Graph; impl A { #[cfg(doc)] fn f(_: crate::B) {} }")]
#[case("memory/a.rs", "#![expect(unsafe_code, reason = \"FFI\")] mod tests {}")]
#[case("memory/mod.rs", "mod a; #[allow(unsafe_code)] fn f() {}")]
#[case("base/a.rs", "#![forbid(unsafe_code)] #![allow(dead_code)] use cuda_driver::Error;")]
#[case("memory/a.rs", "use crate::graph::Graph;")]
#[case("fit/a.rs", "use crate::base::Epoch;")]
#[case("memory/notes.txt", "crate::graph")]
fn passes(#[case] path: &str, #[case] text: &str) {
    assert_eq!(report(&[(path, text)]).unwrap(), [""; 0]);
}

/// The fault is on the last line of each text.
#[rstest]
#[case("standalone", "fit/a.rs", "use crate::graph::Graph;")]
#[case("standalone", "fit/a.rs", "use crate::{base::Error,\n{ops::{A, B}}};")]
#[case("standalone", "fit/a.rs", "use self::super::super::alloc;")]
#[case("standalone", "fit/a.rs", "use super::{View,\nsuper::ext::*};")]
#[case("standalone", "fit/mod.rs", "fn f() {\nsuper::ops::copy() }")]
#[case("standalone", "fit/mod.rs", "mod tests {\nuse super::super::ops; }")]
#[case("standalone", "fit/a.rs", "type A = crate::base::Lock<crate::graph::Graph>;")]
#[case("standalone", "fit/a.rs", "struct A(pub (crate::graph::Graph, u8));")]
#[case("standalone", "fit/a.rs", "fn f() { assert!(\ncrate::ops::is_done()) }")]
#[case("standalone", "fit/a.rs", "macro_rules! m { () => { use $crate::{ops::A}; } }")]
#[case("standalone", "fit/a.rs", "#[error(\"{}\", crate::ops::NAME)] struct A;")]
#[case("standalone", "fit/a.rs", "#[cfg(any(doc, test))] use crate::ops;")]
#[case("root-path", "memory/a.rs", "use crate::Stream;")]
#[case("root-path", "ext/mod.rs", "use super::*;")]
#[case("root-path", "ext/c.rs", "use crate::{self as root};")]
#[case("root-path", "ext/c.rs", "extern crate self as root;")]
#[case("module-path", "base/a.rs", "#[path = \"../ext/a.rs\"] mod a;")]
#[case("fit-without-cuda", "fit/a.rs", "\nfn f(_: ::cuda_driver::DevicePtr) {}")]
#[case("stray-file", "sort.rs", "fn f() {}")]
#[case("unknown-folder", "cache/mod.rs", "fn f() {}")]
#[case("deny-unsafe", "lib.rs", "#![deny(missing_docs)] #[deny(unsafe_code)] mod base;")]
#[case("safe-folder", "base/a.rs", ALLOW)]
#[case("safe-folder", "fit/a.rs", "fn f() {\n#[cfg_attr(unix, expect(unsafe_code))] let a = 1; }")]
#[case("unsafe-scope", "ops/mod.rs", "#![allow(unsafe_code)] mod a; mod b;")]
#[case("unsafe-scope", "ops/mod.rs", "mod a;\n#[allow(unsafe_code)] mod b;")]
#[case("unsafe-scope", "ops/a.rs", "#[allow(unsafe_code)] mod b { mod c; }")]
fn fails(#[case] rule: &str, #[case] path: &str, #[case] text: &str) {
    let report = report(&[(path, text), ("ext/d.rs", "")]).unwrap();
    let start = format!("{path}:{}: [{rule}] ", text.lines().count());
    assert!(matches!(&report[..], [only] if only.starts_with(&start)), "{report:#?}");
}

#[test]
fn a_file_that_does_not_parse_is_named() {
    let error = report(&[("ops/a.rs", "\nstruct 1;")]).unwrap_err();
    assert!(error.to_string().starts_with("ops/a.rs:2: "), "{error}");
}
