//! What takes many minutes. `cargo xtask test --full` runs it.

mod debian;
mod installing;
mod life_cycle;
mod linux_7;
mod musl;
mod released;
mod rr;
mod seeds;
mod selftests;
