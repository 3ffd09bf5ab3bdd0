//! Gives the library the driver's soname, by which the hook knows it.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        println!("cargo::rustc-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic");
    }
}
