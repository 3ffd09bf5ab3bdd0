//! A `cuda.h` for kernels. The toolkit's is for the host, and needs its C library.

use cuda_driver::Version;

use super::{CompileError, Program};
use crate::base::Error;

/// The program with such a header, if it failed to compile for want of one. A program that brings a
/// header of its own, or a C library, never gets here.
pub(super) fn added_to(program: &Program, error: &Error, compiler: Version) -> Option<Program> {
    let log = error.downcast_ref::<CompileError>()?.log();
    let line = log.lines().find(|line| line.contains("open source file \""))?;
    let (place, missing) = line.split_once("open source file \"")?;
    let is_in_toolkits = ["/cuda.h(", "\\cuda.h("].iter().any(|name| place.contains(name));
    let lacks_header = missing.starts_with("cuda.h\"")
        || (is_in_toolkits
            && ["stdlib.h\"", "stdint.h\""].iter().any(|it| missing.starts_with(it)));
    lacks_header.then(|| program.clone().header("cuda.h", text(compiler)))
}

fn text(compiler: Version) -> String {
    let version = compiler.as_raw();
    // The toolkit's own alignment, so that a struct which holds a map has the layout that nvcc gives it.
    let alignment = if compiler.major() < 13 { 64 } else { 128 };
    format!(
        "#pragma once
#define CUDA_VERSION {version}
typedef unsigned int cuuint32_t;
typedef unsigned long long cuuint64_t;
typedef unsigned long long CUdeviceptr;
typedef struct __align__({alignment}) CUtensorMap_st {{ cuuint64_t opaque[16]; }} CUtensorMap;
"
    )
}

/// The advice for a log in which a program names the type without the header.
pub(super) fn advice(log: &str) -> Option<String> {
    log.contains("identifier \"CUtensorMap\" is undefined")
        .then(|| "add `#include <cuda.h>`, which defines CUtensorMap".to_owned())
}
