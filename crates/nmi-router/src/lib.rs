//! Decides who gets an NMI while a guest has the PMU, and when PMIs may bypass the host.
//!
//! An NMI carries no word of its source, and it is handled in the kernel, where no crate can run.
//! So each rule is a pure function of a few yes-or-no facts, and `cargo xtask generate` tabulates it
//! for the kernel shim, which gathers the facts, looks the answer up, and acts.
//!
//! ```
//! use nmi_router::{Facts, NmiFact, route};
//!
//! let skidded = Facts::none().with(NmiFact::GuestArmedLvtpc).with(NmiFact::LvtpcMasked);
//! assert!(route(skidded).inject_pmi);
//! ```

#![no_std]
#![forbid(unsafe_code)]

mod entry;
mod facts;
mod nmi;
mod svm;

pub use entry::{EntryFact, Veto, veto_direct};
pub use facts::{Fact, Facts};
pub use nmi::{NmiFact, Route, route};
pub use svm::{SvmFact, SvmRoute, route_on_svm};
