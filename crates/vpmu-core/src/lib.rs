//! Guest PMU policy for KVM-based VMMs: what the host can give, what a VM gets, what its CPUID
//! says, and what came of it.
//!
//! The crate takes file descriptors and plain data, so the VMM may be on any version of kvm-ioctls.
//!
//! ```no_run
//! use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
//! use vpmu_core::{HostPmu, Request};
//!
//! let kvm = kvm_ioctls::Kvm::new()?;
//! let plan = HostPmu::probe(&kvm)?.plan(Request::Passthrough)?;
//!
//! let vm = kvm.create_vm()?;
//! vm.create_irq_chip()?;
//! let mut pmu = plan.enable(&vm)?;
//!
//! let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
//! for leaf in cpuid.as_mut_slice() {
//!     [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] =
//!         pmu.adjust_cpuid(leaf.function, leaf.index, [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
//! }
//! let vcpu = vm.create_vcpu(0)?;
//! vcpu.set_cpuid2(&cpuid)?;
//! pmu.add_vcpu(&vcpu)?;
//!
//! // Run the guest, and then:
//! println!("{:?}", pmu.statistics()?.pmis);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod abi;
mod amd;
mod binary_stats;
mod cpu;
mod cpuid;
mod cr3_trace;
mod error;
mod event_codes;
mod exit_reasons;
mod feature;
mod filter;
mod host;
mod hybrid;
mod ioctls;
mod mode;
mod pebs;
mod plan;
mod refusal;
mod statistics;
mod upstream;
mod vcpu;
mod vm;

pub use cpu::{Cpu, Vendor};
pub use cr3_trace::{Cr3Run, Cr3Trace, Cr3Tracer};
pub use error::Error;
pub use feature::Feature;
pub use filter::{Event, EventFilter, FilterError};
pub use host::{HostPmu, Owner, Shim};
pub use hybrid::CoreKind;
pub use ioctls::{Ioctl, Thread, ioctls};
pub use mode::{Mode, Provider, Request, Scope, UnknownMode};
pub use plan::Plan;
pub use refusal::Refusal;
pub use statistics::{Demotions, Exits, Pmis, Statistics, Switches};
pub use upstream::Upstream;
pub use vcpu::{PmuState, VcpuPmu};
pub use vm::VmPmu;
