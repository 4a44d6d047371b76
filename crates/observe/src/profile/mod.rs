//! Records a profile of the guest, KVM and the VMM.

mod guest_stack;
mod plan;
mod profiler;
mod translated;
mod vcpu;

pub use self::profiler::Profiler;
pub use self::translated::TranslatedSampler;
pub use self::vcpu::read_msr;
