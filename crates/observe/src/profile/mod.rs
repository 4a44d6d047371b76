//! Records a profile of the guest, KVM and the VMM.

mod plan;
mod profiler;
mod vcpu;

pub use self::profiler::Profiler;
pub use self::vcpu::read_msr;
