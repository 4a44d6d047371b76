//! What takes many minutes. `cargo xtask test --full` runs it.

mod debian;
mod installing;
mod life_cycle;
mod musl;
mod released;
mod rr;
mod seeds;
mod selftests;
