//! CPUID and MSR corrections that let Linux find the PMU and use the machine fully.

use x86::msr;

use super::binary::Function;
use super::cpu::Cpu;
use super::with_machine;
use crate::model::{clock, trace};

pub type Leaf = [u32; 4];
pub const EAX: usize = 0;
pub const EBX: usize = 1;
pub const ECX: usize = 2;
pub const EDX: usize = 3;

/// The start of Bochs's `bx_cpuid_t`, of which each CPU has one.
#[repr(C)]
pub struct CpuModel {
    methods: *const (),
    pub cpu: Cpu,
}

// SAFETY: the signature is that of the mangled name, with `this` first.
static GET_CPUID_LEAF: Function<extern "C" fn(&CpuModel, u32, u32, &mut Leaf)> =
    unsafe { Function::new(c"_ZNK18corei7_skylake_x_t14get_cpuid_leafEjjP16cpuid_function_t") };

pub fn install() {
    GET_CPUID_LEAF.detour(get_cpuid_leaf);
}

/// Without interrupt remapping, Linux uses x2APIC only under a hypervisor that it knows. So the
/// machine poses as a KVM that has no features.
pub fn announce_hypervisor(function: u32, leaf: &mut Leaf) {
    const HYPERVISOR: u32 = 1 << 31;
    match function {
        1 => leaf[ECX] |= HYPERVISOR,
        0x4000_0000 => {
            let signature = [*b"KVMK", *b"VMKV", *b"M\0\0\0"].map(u32::from_le_bytes);
            *leaf = [0x4000_0001, signature[0], signature[1], signature[2]];
        }
        0x4000_0001..=0x4fff_ffff => *leaf = [0; 4],
        _ => {}
    }
}

extern "C" fn get_cpuid_leaf(model: &CpuModel, function: u32, index: u32, leaf: &mut Leaf) {
    const DEBUG_STORE_BY_RING: u32 = 1 << 4;
    const DEBUG_STORE_ECX: u32 = 1 << 2;
    const DEBUG_STORE_EDX: u32 = 1 << 21;
    const ERMS: u32 = 1 << 9;
    const PROCESSOR_TRACE: u32 = 1 << 25;
    const APERF_AND_MPERF: u32 = 1 << 0;
    const CORES_FIELD_SHIFT: u32 = 26;
    /// Family 6, model 0x8F, stepping 8.
    const SAPPHIRE_RAPIDS: u32 = 0x8_06f8;
    /// Model 0x97, stepping 2.
    const ALDER_LAKE: u32 = 0x9_0672;
    const LBR_LEAF: u32 = 0x1c;

    let shape = with_machine(|machine| machine.shape).of_cpu(model.cpu.id() as usize, Cpu::count());
    GET_CPUID_LEAF.original()(model, function, index, leaf);
    announce_hypervisor(function, leaf);
    match (function, index) {
        (0, _) if shape.recent => leaf[EAX] = LBR_LEAF,
        (1, _) => {
            leaf[ECX] &= !DEBUG_STORE_BY_RING;
            if shape.recent {
                leaf[EAX] = if shape.hybrid.is_some() { ALDER_LAKE } else { SAPPHIRE_RAPIDS };
            } else {
                leaf[ECX] &= !DEBUG_STORE_ECX;
                leaf[EDX] &= !DEBUG_STORE_EDX;
            }
        }
        (0x1a, _) if shape.recent => {
            *leaf = [shape.hybrid.map_or(0, |kind| (kind as u32) << 24 | 1), 0, 0, 0]
        }
        (0x17..LBR_LEAF, _) if shape.recent => *leaf = [0; 4],
        (LBR_LEAF, _) => *leaf = shape.lbr_leaf().unwrap_or(*leaf),
        // Bochs reports the real part's cores, and Linux warns when leaf 0xB disagrees.
        (4, _) => {
            let cpus =
                u32::try_from(Cpu::count().next_power_of_two()).expect("the count is one byte");
            let cores = cpus / with_machine(|machine| machine.threads);
            leaf[EAX] =
                leaf[EAX] & ((1 << CORES_FIELD_SHIFT) - 1) | (cores - 1) << CORES_FIELD_SHIFT;
        }
        (6, _) => leaf[ECX] |= APERF_AND_MPERF,
        // Bochs steps `rep movsb` by the byte, so software must not prefer it.
        (7, 0) => {
            leaf[EBX] = leaf[EBX] & !ERMS | PROCESSOR_TRACE;
            leaf[EDX] |= shape.extended_features();
        }
        (0xa, _) => *leaf = shape.cpuid_leaf(),
        (0x14, _) => *leaf = trace::cpuid_leaf(index),
        // Told the crystal, Linux trusts 3.5 GHz and does not calibrate the TSC against the legacy
        // timers, which run at another pace.
        (0x15, _) => *leaf = clock::CPUID_LEAF,
        _ => {}
    }
}

/// The value of an MSR that Bochs would read as zero.
pub fn constant_msr(number: u32) -> Option<u64> {
    const FAST_STRINGS: u64 = 1 << 0;
    const PERFMON_AVAILABLE: u64 = 1 << 7;
    const BTS_UNAVAILABLE: u64 = 1 << 11;
    const PEBS_UNAVAILABLE: u64 = 1 << 12;
    match number {
        msr::IA32_MISC_ENABLE => {
            let has_pebs = with_machine(|machine| machine.shape.recent);
            let pebs = if has_pebs { 0 } else { PEBS_UNAVAILABLE };
            Some(FAST_STRINGS | PERFMON_AVAILABLE | BTS_UNAVAILABLE | pebs)
        }
        // Linux distrusts the TSC deadline timer under older microcode.
        msr::IA32_BIOS_SIGN_ID => Some(0x0200_7006 << 32),
        msr::MSR_PLATFORM_INFO => Some(clock::PLATFORM_INFO),
        _ => None,
    }
}

/// The bits to add to an MSR that Bochs has.
pub fn missing_bits(number: u32) -> u64 {
    const TRACE_IN_VMX_OPERATION: u64 = 1 << 14;
    if number == msr::IA32_VMX_MISC { TRACE_IN_VMX_OPERATION } else { 0 }
}
