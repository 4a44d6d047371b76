//! What is measured.

use vpmu_selftest::guest::registers::{
    self, LEGACY_COUNTER, branches_event, cycles_event, globals, is_intel,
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
    PmiOnAmd,
    NmiHandler,
    NmiHandlerOnZen2,
    NmiHandlerOnZen4,
    FaultHandler,
}

/// What a routine finds in ECX.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Register {
    Selector,
    Counter,
    FullWidthCounter,
    GlobalCtrl,
    GlobalStatus,
    Number(u32),
}

impl Register {
    /// Its number on this CPU, if that has it.
    pub(crate) fn number(self) -> Option<u32> {
        Some(match self {
            Self::Selector => registers::selector(0),
            Self::Counter if is_intel() => LEGACY_COUNTER,
            Self::Counter | Self::FullWidthCounter => registers::counter(0),
            Self::GlobalCtrl => globals()?.control,
            Self::GlobalStatus => globals()?.status,
            Self::Number(number) => number,
        })
    }
}

const ENABLED_IN_EVERY_RING: u64 = 0x43_0000;
const IN_RING_3: u32 = 1 << 16;

/// The edge and level register of KVM's own PIC, so that the VMM is not involved.
const KERNEL_PORT: u32 = 0x4d0;
/// No CPU has it.
const ABSENT_MSR: Register = Register::Number(0x1fff);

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
    pub(crate) fn selectors(self) -> Vec<u64> {
        match self {
            Self::Nothing => Vec::new(),
            Self::Cycles => vec![count_cycles()],
            Self::Instructions => vec![ENABLED_IN_EVERY_RING | 0xc0],
            Self::SampledBranches => {
                vec![ENABLED_IN_EVERY_RING | registers::INTERRUPT | branches_event()]
            }
            Self::Stopped => vec![count_cycles(), 0],
        }
    }
}

fn count_cycles() -> u64 {
    ENABLED_IN_EVERY_RING | cycles_event()
}

/// Something that a guest does over and over.
#[derive(Clone, Copy)]
pub struct Operation {
    /// One word.
    pub name: &'static str,
    pub(crate) routine: Routine,
    pub(crate) counting: Counting,
    pub(crate) eax: fn() -> u64,
    pub(crate) ebx: u32,
    pub(crate) ecx: Register,
    pub(crate) edx: u32,
}

impl Operation {
    const fn new(name: &'static str, routine: Routine, counting: Counting) -> Self {
        Self { name, routine, counting, eax: || 0, ebx: 0, ecx: Register::Number(0), edx: 0 }
    }

    const fn read(name: &'static str, msr: Register) -> Self {
        Self { ecx: msr, ..Self::new(name, Routine::Rdmsr, Counting::Cycles) }
    }

    const fn write(name: &'static str, msr: Register, value: fn() -> u64) -> Self {
        Self { ecx: msr, eax: value, ..Self::new(name, Routine::Wrmsr, Counting::Cycles) }
    }

    const fn port(name: &'static str, routine: Routine) -> Self {
        Self { edx: KERNEL_PORT, ..Self::new(name, routine, Counting::Cycles) }
    }

    /// An exit that retires no instruction.
    const fn fault(name: &'static str, counting: Counting) -> Self {
        Self { counting, ..Self::read(name, ABSENT_MSR) }
    }

    /// Whether it makes sense only with a PMU. The rest then run with no counter.
    pub(crate) fn needs_pmu(&self) -> bool {
        let uses_msr = matches!(self.routine, Routine::Rdmsr | Routine::Wrmsr);
        matches!(self.routine, Routine::Rdpmc | Routine::Pmi) || uses_msr && self.ecx != ABSENT_MSR
    }
}

/// From the write that winds a counter to its brink, to the return from the handler.
pub const PMI_ROUND_TRIP: Operation =
    Operation::new("pmi", Routine::Pmi, Counting::SampledBranches);

/// Next to nothing, so that a run of one turn costs only the way in from the VMM and back.
pub const VCPU_SWITCH: Operation =
    Operation::new("vcpu_switch", Routine::Nothing, Counting::Cycles);

/// Every operation that is measured by its turns.
pub const OPERATIONS: &[Operation] = &[
    Operation::read("read_selector", Register::Selector),
    Operation::write("write_selector", Register::Selector, count_cycles),
    Operation {
        ebx: IN_RING_3,
        ..Operation::write("change_selector", Register::Selector, count_cycles)
    },
    Operation::read("read_counter", Register::Counter),
    Operation::write("write_counter", Register::FullWidthCounter, || 0),
    Operation::read("read_global_ctrl", Register::GlobalCtrl),
    Operation::write("write_global_ctrl", Register::GlobalCtrl, || 1),
    Operation::read("read_global_status", Register::GlobalStatus),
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
