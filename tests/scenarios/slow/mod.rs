//! What takes many minutes. `cargo xtask test --full` runs it.

mod bolt;
mod debian;
mod features;
mod installing;
mod lengthy;
mod life_cycle;
mod linux_7;
mod musl;
mod released;
mod rr;
mod seeds;
mod selftests;
mod translation;
mod zen;
