//! Turns addresses into names, and copies of stacks into addresses.

mod binary;
mod files;
mod kernel;
mod kernels;
mod namer;
mod programs;
mod table;
mod unwind;

pub use self::files::MappedFile;
pub use self::kernels::{Kernels, Landmark};
pub use self::namer::Symbols;
