//! Measures the energy of the guest's processes.

mod cpus;
mod ledger;
mod meter;
mod names;
mod pt;
mod rapl;
mod tracer;

pub use self::ledger::joules;
pub use self::meter::Meter;
