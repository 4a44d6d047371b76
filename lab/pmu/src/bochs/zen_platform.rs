//! CPUID corrections that make Bochs's Ryzen 1700 a Zen 2 or a Zen 4.

use super::binary::Function;
use super::cpu::Cpu;
use super::platform::{self, CpuModel, EAX, EBX, ECX, EDX, Leaf};
use super::with_machine;
use crate::model::{LBR_ENTRIES, Zen};

// SAFETY: the signature is that of the mangled name, with `this` first.
static GET_CPUID_LEAF: Function<extern "C" fn(&CpuModel, u32, u32, &mut Leaf)> =
    unsafe { Function::new(c"_ZNK7ryzen_t14get_cpuid_leafEjjP16cpuid_function_t") };

pub fn install() {
    GET_CPUID_LEAF.detour(get_cpuid_leaf);
}

extern "C" fn get_cpuid_leaf(model: &CpuModel, function: u32, index: u32, leaf: &mut Leaf) {
    const ROME: u32 = 0x83_0f10;
    const GENOA: u32 = 0xa1_0f11;
    const VIRTUAL_GIF_AND_NMI: u32 = 1 << 16 | 1 << 25;
    const PERFMON_LEAF: u32 = 0x8000_0022;
    /// PerfMonV2, the LBR stack, and the freezing of both.
    const PERFMON_FEATURES: u32 = 0b111;
    const SHARERS_SHIFT: u32 = 14;

    let (is_zen_4, threads) =
        with_machine(|machine| (machine.shape.zen == Some(Zen::Four), machine.threads));
    let cpus = u32::try_from(Cpu::count()).expect("the count is one byte");
    let id = model.cpu.id();
    GET_CPUID_LEAF.original()(model, function, index, leaf);
    platform::announce_hypervisor(function, leaf);
    match function {
        1 | 0x8000_0001 => leaf[EAX] = if is_zen_4 { GENOA } else { ROME },
        0x8000_0000 if is_zen_4 => leaf[EAX] = PERFMON_LEAF,
        // Bochs announces scalable machine checks, and has neither their banks nor their LVT entries.
        0x8000_0007 => leaf[EBX] = 0,
        0x8000_0008 => leaf[ECX] = cpus.next_power_of_two().ilog2() << 12 | (cpus - 1),
        0x8000_000a if is_zen_4 => leaf[EDX] |= VIRTUAL_GIF_AND_NMI,
        0x8000_001d if index < 4 => {
            let sharers = if index == 3 { cpus } else { threads };
            leaf[EAX] = leaf[EAX] & ((1 << SHARERS_SHIFT) - 1) | (sharers - 1) << SHARERS_SHIFT;
        }
        0x8000_001e => (leaf[EAX], leaf[EBX]) = (id, (threads - 1) << 8 | (id / threads)),
        // Bochs announces IBS and memory encryption here, and has neither.
        0x8000_001b | 0x8000_001f => *leaf = [0; 4],
        PERFMON_LEAF if is_zen_4 => {
            let depth = u32::try_from(LBR_ENTRIES).expect("the stack is short");
            // The core's counters, the stack's entries, and the data fabric's counters.
            *leaf = [PERFMON_FEATURES, 6 | depth << 4 | 4 << 10, 0, 0];
        }
        _ => {}
    }
}
