//! What is measured.

use x86::msr::{
    IA32_A_PMC0, IA32_PERF_GLOBAL_CTRL, IA32_PERF_GLOBAL_STAUS, IA32_PERFEVTSEL0, IA32_PMC0,
};

/// In the order of routines.S.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Routine {
    Nothing,
    Rdmsr,
    Wrmsr,
    Rdpmc,
    Cpuid,
    Vmcall,
    In,
    Out,
    Pmi,
    NmiHandler,
    FaultHandler,
}

const ENABLED_IN_EVERY_RING: u32 = 0x43_0000;
const IN_RING_3: u32 = 1 << 16;
const INTERRUPT: u32 = 1 << 20;

/// The edge and level register of KVM's own PIC, so that the VMM is not involved.
const KERNEL_PORT: u32 = 0x4d0;
/// No CPU has it.
const ABSENT_MSR: u32 = 0x1fff;

/// What the guest's counter 0 counts meanwhile.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Counting {
    /// It is off.
    Nothing,
    /// Cycles, as under `perf record`.
    Cycles,
    /// Instructions, so that KVM must count those that it emulates.
    Instructions,
    /// Branches, with a PMI.
    SampledBranches,
    /// Nothing any more: it has been started and stopped.
    Stopped,
}

impl Counting {
    /// The values that the guest writes to its selector, in turn.
    pub(crate) const fn selectors(self) -> &'static [u32] {
        match self {
            Self::Nothing => &[],
            Self::Cycles => &[ENABLED_IN_EVERY_RING | 0x3c],
            Self::Instructions => &[ENABLED_IN_EVERY_RING | 0xc0],
            Self::SampledBranches => &[ENABLED_IN_EVERY_RING | INTERRUPT | 0xc4],
            Self::Stopped => &[ENABLED_IN_EVERY_RING | 0x3c, 0],
        }
    }
}

/// Something that a guest does over and over.
#[derive(Clone, Copy)]
pub struct Operation {
    /// One word.
    pub name: &'static str,
    pub(crate) routine: Routine,
    pub(crate) counting: Counting,
    pub(crate) eax: u32,
    pub(crate) ebx: u32,
    pub(crate) ecx: u32,
    pub(crate) edx: u32,
}

impl Operation {
    const fn new(name: &'static str, routine: Routine, counting: Counting) -> Self {
        Self { name, routine, counting, eax: 0, ebx: 0, ecx: 0, edx: 0 }
    }

    const fn read(name: &'static str, msr: u32) -> Self {
        Self { ecx: msr, ..Self::new(name, Routine::Rdmsr, Counting::Cycles) }
    }

    pub(crate) const fn write(name: &'static str, msr: u32, value: u32) -> Self {
        Self { ecx: msr, eax: value, ..Self::new(name, Routine::Wrmsr, Counting::Cycles) }
    }

    const fn port(name: &'static str, routine: Routine) -> Self {
        Self { edx: KERNEL_PORT, ..Self::new(name, routine, Counting::Cycles) }
    }

    /// An exit that retires no instruction.
    const fn fault(name: &'static str, counting: Counting) -> Self {
        Self { counting, ..Self::read(name, ABSENT_MSR) }
    }

    /// Whether it makes sense only with an Intel PMU. The rest then run with no counter.
    pub(crate) fn needs_pmu(&self) -> bool {
        let uses_msr = matches!(self.routine, Routine::Rdmsr | Routine::Wrmsr);
        matches!(self.routine, Routine::Rdpmc | Routine::Pmi) || uses_msr && self.ecx != ABSENT_MSR
    }
}

const CYCLES: u32 = Counting::Cycles.selectors()[0];

/// From the write that winds a counter to its brink, to the return from the handler.
pub const PMI_ROUND_TRIP: Operation =
    Operation::new("pmi", Routine::Pmi, Counting::SampledBranches);

/// Next to nothing, so that a run of one turn costs only the way in from the VMM and back.
pub const VCPU_SWITCH: Operation =
    Operation::new("vcpu_switch", Routine::Nothing, Counting::Cycles);

/// Every operation that is measured by its turns.
pub const OPERATIONS: &[Operation] = &[
    Operation::read("read_selector", IA32_PERFEVTSEL0),
    Operation::write("write_selector", IA32_PERFEVTSEL0, CYCLES),
    Operation { ebx: IN_RING_3, ..Operation::write("change_selector", IA32_PERFEVTSEL0, CYCLES) },
    Operation::read("read_counter", IA32_PMC0),
    Operation::write("write_counter", IA32_A_PMC0, 0),
    Operation::read("read_global_ctrl", IA32_PERF_GLOBAL_CTRL),
    Operation::write("write_global_ctrl", IA32_PERF_GLOBAL_CTRL, 1),
    Operation::read("read_global_status", IA32_PERF_GLOBAL_STAUS),
    Operation::new("rdpmc", Routine::Rdpmc, Counting::Cycles),
    Operation::new("cpuid_no_counter", Routine::Cpuid, Counting::Nothing),
    Operation::new("cpuid", Routine::Cpuid, Counting::Cycles),
    Operation::new("cpuid_counted", Routine::Cpuid, Counting::Instructions),
    Operation::new("vmcall", Routine::Vmcall, Counting::Cycles),
    Operation::port("in", Routine::In),
    Operation::port("out", Routine::Out),
    Operation::fault("fault_no_counter", Counting::Nothing),
    Operation::fault("fault_counter_stopped", Counting::Stopped),
    Operation::fault("fault", Counting::Instructions),
    PMI_ROUND_TRIP,
];
