//! Ioctls that no crate names. Each is its type and its number, without its size and direction.

pub const TYPE_AND_NUMBER: u64 = 0xffff;
pub const TYPE: u64 = 0xff00;

pub const KVMIO: u64 = 0xae00;
pub const KVM_RUN: u64 = KVMIO | 0x80;
pub const KVM_GET_REGS: u64 = KVMIO | 0x81;
pub const KVM_GET_SREGS: u64 = KVMIO | 0x83;
pub const KVM_GET_MSRS: u64 = KVMIO | 0x88;
pub const KVM_GET_LAPIC: u64 = KVMIO | 0x8e;
pub const KVM_GET_CPUID2: u64 = KVMIO | 0x91;
pub const KVM_GET_MP_STATE: u64 = KVMIO | 0x98;
pub const KVM_NMI: u64 = KVMIO | 0x9a;
pub const KVM_GET_VCPU_EVENTS: u64 = KVMIO | 0x9f;
pub const KVM_GET_DEBUGREGS: u64 = KVMIO | 0xa1;
pub const KVM_GET_TSC_KHZ: u64 = KVMIO | 0xa3;
pub const KVM_GET_XSAVE: u64 = KVMIO | 0xa4;
pub const KVM_GET_XCRS: u64 = KVMIO | 0xa6;
pub const KVM_KVMCLOCK_CTRL: u64 = KVMIO | 0xad;
pub const KVM_GET_XSAVE2: u64 = KVMIO | 0xcf;

pub const PERF_EVENT_IOC_ENABLE: u64 = 0x2400;
pub const PERF_EVENT_IOC_DISABLE: u64 = 0x2401;
pub const PERF_EVENT_IOC_ID: u64 = 0x2407;
