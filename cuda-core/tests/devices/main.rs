//! Several GPUs. These run on the simulator, but for those in `real`.

mod copies;
mod grants;
mod real;
mod revoked;
mod support;
mod waits;
