//! End-to-end scenarios: the real shim, VMM and guests, in the lab.
//!
//! They are marked ignored because they fetch packages and build a kernel. `cargo xtask test`
//! runs them.

mod advice;
mod api;
mod bad_input;
mod boot;
mod clones;
mod command;
mod console;
mod devices;
mod doctor;
mod embedding;
mod energy;
mod features;
mod harness;
mod hybrid;
mod lab_energy;
mod lab_itself;
mod lbr;
mod life_cycle;
mod network;
mod other_hosts;
mod pprof;
mod privileges;
mod profiles;
mod real_hosts;
mod reports;
mod results;
mod run;
mod safeguards;
mod sampling;
mod scope;
mod shares;
mod sharing;
mod slow;
mod snapshots;
mod staging;
mod stat;
mod translation;
mod unmodified;
mod zen;
