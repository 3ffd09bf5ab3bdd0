//! The bytes of an entry, whole and damaged.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::UNIX_EPOCH;

use cuda_core::{Program, Result, Target};
use sha2::{Digest, Sha256};

use super::Outcome::{Hit, Miss};
use super::{Cached, files, numbered};
use crate::HOPPER;

/// The magic, the version and the key.
const HEADER: usize = 8 + 4 + 32;

fn sealed(bytes: &[u8]) -> Vec<u8> {
    [bytes, &Sha256::digest(bytes)].concat()
}

fn joined(fields: &[&[u8]]) -> Vec<u8> {
    fields.iter().flat_map(|it| [&(it.len() as u64).to_le_bytes(), *it].concat()).collect()
}

fn format_1(key: &[u8], fields: &[&[u8]]) -> Vec<u8> {
    sealed(&[b"FERRULEC\x01\0\0\0", key, &joined(fields)].concat())
}

#[test]
fn format_1_is_written_and_read_as_the_manual_lays_it_out() -> Result<()> {
    let (cached, program) = (Cached::new(compiler!())?, numbered(0).name_expression("put"));
    let compile = || cached.watch(|it| it.compile(&program, Target::ptx(HOPPER)));
    let (_, compiled) = compile();
    let file = files(&cached.folder()).remove(0);
    let written = fs::read(&file)?;
    let key = &written[12..HEADER];
    let hexadecimal: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
    assert!(file.ends_with(format!("v1-{hexadecimal}.ferrule-cache")), "{file:?}");
    let fields = [compiled.image(), compiled.log().as_bytes(), b"put", b"_Z3putPi"];
    assert_eq!(written, format_1(key, &fields));

    fs::write(&file, format_1(key, &[b"image", b"log", b"put", b"symbol"]))?;
    let (outcome, read) = compile();
    assert_eq!((outcome, read.image(), read.log()), (Hit, &b"image"[..], "log"));
    assert_eq!(read.symbol("put"), Some("symbol"));
    Ok(())
}

/// The key is worked out here as version 0.1.0 does it.
#[test]
fn an_entry_of_the_first_release_is_a_hit() -> Result<()> {
    let cached = Cached::new(compiler!())?;
    let (installed, root) = (cached.compiler.path().unwrap(), cached.scratch.path());
    let library = installed.canonicalize()?;
    let headers = library.ancestors().skip(2).take(2).flat_map(|install| {
        [
            "include/cccl",
            "include",
            "cuda_runtime/include",
            "cuda_nvcc/include",
            "cuda_cccl/include",
        ]
        .map(|folder| install.join(folder))
    });
    let hallmarks = ["cuda_fp16.h", "crt/mma.h", "cuda/atomic"];
    let toolkit = headers.filter(|folder| hallmarks.iter().any(|it| folder.join(it).is_file()));
    let mut options = vec![format!("--include-path={}", root.display())];
    options.extend(toolkit.map(|folder| format!("--include-path={}", folder.display())));
    options.push("--gpu-architecture=compute_90".into());

    let (source, header, text) = ("#include <value.h>", root.join("value.h"), "// A header");
    fs::write(&header, text)?;
    let digest = |fields: &[&[u8]]| Sha256::digest(joined(fields));
    let stamp = fs::metadata(&library)?;
    let time = stamp.modified()?.duration_since(UNIX_EPOCH).unwrap().as_nanos().to_le_bytes();
    let build =
        digest(&[library.as_os_str().as_encoded_bytes(), &stamp.len().to_le_bytes(), &time]);
    let (count, none) = (options.len().to_le_bytes(), 0_usize.to_le_bytes());
    let mut fields: Vec<&[u8]> = vec![b"compile", &build, &count];
    fields.extend(options.iter().map(String::as_bytes));
    fields.extend([b"program.cu", source.as_bytes(), &none, &none]);
    fields.extend([header.as_os_str().as_encoded_bytes(), text.as_bytes()]);
    let key = digest(&fields);
    let entry = cached.folder().join(format!("v1-{key:x}.ferrule-cache"));
    fs::write(&entry, format_1(&key, &[b"image", b"log"]))?;
    fs::set_permissions(&entry, Permissions::from_mode(0o600))?;

    let program = Program::new(source).include_path(root);
    let (outcome, read) = cached.watch(|it| it.compile(&program, Target::ptx(HOPPER)));
    assert_eq!((outcome, read.image(), read.log()), (Hit, &b"image"[..], "log"));
    Ok(())
}

#[test]
fn a_damaged_entry_is_a_miss_and_is_replaced() -> Result<()> {
    let cached = Cached::new(compiler!())?;
    cached.numbered(0);
    let file = files(&cached.folder()).remove(0);
    let whole = fs::read(&file)?;
    let (key, body) = (&whole[12..HEADER], &whole[..whole.len() - 32]);
    let mut damaged = vec![
        Vec::new(),
        vec![0; whole.len()],
        [&whole[..], b"\n"].concat(),
        // These have the right checksum.
        sealed(&[b"FERRULEC\x02", &body[9..]].concat()),
        sealed(&[&body[..HEADER], &[0xff; 8], &body[HEADER + 8..]].concat()),
        sealed(&body[..body.len() - 1]),
        format_1(&[0; 32], &[b"another key's", b""]),
        format_1(key, &[b"image", b"\xff"]),
        format_1(key, &[b"image", b"", b"a name with no symbol"]),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..8 {
        let mut flipped = whole.clone();
        flipped[random.usize(..whole.len())] ^= 1 << random.u8(..8);
        damaged.extend([flipped, whole[..random.usize(..whole.len())].to_vec()]);
    }
    for (index, bytes) in damaged.iter().enumerate() {
        fs::write(&file, bytes)?;
        assert_eq!([cached.numbered(0), cached.numbered(0)], [Miss, Hit], "case {index}");
    }
    Ok(())
}
