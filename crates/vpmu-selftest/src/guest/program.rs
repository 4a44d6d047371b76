//! The guest's code, and the operations that it understands.

use x86::msr;

pub const CODE_SIZE: usize = 0x400;
pub const GP_HANDLER: u64 = 0x180;
pub const NMI_HANDLER: u64 = 0x1c0;
pub const INTERRUPT_HANDLER: u64 = 0x1e0;

pub const KERNEL_CODE: u16 = 0x08;
pub const KERNEL_DATA: u16 = 0x10;
const USER_DATA: u16 = 0x18 | 3;
const USER_CODE: u16 = 0x20 | 3;

pub const END_PORT: u16 = 0x10;
pub const LEAVE_PORT: u16 = 0x11;

/// Where the operations are, from the start of a vCPU's mailbox.
pub const PROGRAM: u64 = 0x4000;

/// `KVM_HC_VPMU_REPLAY_NMI`.
const REPLAY_HYPERCALL: u32 = 0x5650_4d55;

/// A quadword of a vCPU's mailbox.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    /// In: the sampling period of counter 0.
    Period = 0,
    /// In: what the handler writes to LVTPC, or zero to leave it as it is.
    RearmWith = 8,
    /// In: the handler stays until it is released.
    HoldInHandler = 16,
    /// In: the handler ends the run, as if the program had.
    StopInHandler = 24,
    /// In: ends a hold.
    Released = 32,
    /// Out: a hold has begun.
    Holding = 40,
    /// Out: interrupts with counter 0 overflowed.
    Samples = 48,
    /// Out: interrupts without.
    Unexplained = 56,
    /// In: the MSR of counter 0.
    CounterMsr = 64,
    /// In: that of the global status, or zero.
    StatusMsr = 72,
    /// In: the one that clears the status, or zero.
    ResetMsr = 80,
    /// In: the next handler ends the run before it has looked at the counter.
    StopBeforeServing = 88,
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Write(u32, u64),
    Read(u32),
    Rdpmc(u32),
    /// In ring 3, this many turns of two instructions, one of them a branch.
    Branches(u64),
    /// In ring 3, this many turns of seven instructions: two CPUIDs, with a branch after each.
    Cpuids(u64),
    /// In ring 0, this many turns.
    Spin(u64),
    /// Spins until [`Field::Released`].
    Hold,
    /// The cooperative hypercall.
    RequestReplay,
    /// Exits to user space, which puts the vCPU.
    Leave,
}

/// Zero ends a program.
enum Kind {
    Write = 1,
    Read,
    Rdpmc,
    Branches,
    Cpuids,
    Spin,
    Hold,
    RequestReplay,
    Leave,
}

impl Op {
    pub(super) fn encode(self) -> [u64; 4] {
        let (kind, number, value) = match self {
            Self::Write(msr, value) => (Kind::Write, msr, value),
            Self::Read(msr) => (Kind::Read, msr, 0),
            Self::Rdpmc(counter) => (Kind::Rdpmc, counter, 0),
            Self::Branches(turns) => (Kind::Branches, 0, turns),
            Self::Cpuids(turns) => (Kind::Cpuids, 0, turns),
            Self::Spin(turns) => (Kind::Spin, 0, turns),
            Self::Hold => (Kind::Hold, 0, 0),
            Self::RequestReplay => (Kind::RequestReplay, REPLAY_HYPERCALL, 0),
            Self::Leave => (Kind::Leave, 0, 0),
        };
        [kind as u64, number.into(), value, 0]
    }

    pub(super) fn has_result(self) -> bool {
        matches!(self, Self::Read(_) | Self::Rdpmc(_) | Self::RequestReplay)
    }
}

std::arch::global_asm!(
    include_str!("interpreter.S"),
    CODE_SIZE = const CODE_SIZE,
    GP_HANDLER = const GP_HANDLER,
    NMI_HANDLER = const NMI_HANDLER,
    INTERRUPT_HANDLER = const INTERRUPT_HANDLER,
    USER_DATA = const USER_DATA,
    USER_CODE = const USER_CODE,
    END_PORT = const END_PORT,
    LEAVE_PORT = const LEAVE_PORT,
    PROGRAM = const PROGRAM,
    PERIOD = const Field::Period as u64,
    REARM_WITH = const Field::RearmWith as u64,
    HOLD_IN_HANDLER = const Field::HoldInHandler as u64,
    STOP_IN_HANDLER = const Field::StopInHandler as u64,
    STOP_BEFORE_SERVING = const Field::StopBeforeServing as u64,
    RELEASED = const Field::Released as u64,
    HOLDING = const Field::Holding as u64,
    SAMPLES = const Field::Samples as u64,
    UNEXPLAINED = const Field::Unexplained as u64,
    WRMSR = const Kind::Write as u64,
    RDMSR = const Kind::Read as u64,
    RDPMC = const Kind::Rdpmc as u64,
    BRANCHES = const Kind::Branches as u64,
    CPUIDS = const Kind::Cpuids as u64,
    SPIN = const Kind::Spin as u64,
    HOLD = const Kind::Hold as u64,
    REQUEST_REPLAY = const Kind::RequestReplay as u64,
    LEAVE = const Kind::Leave as u64,
    EOI = const msr::IA32_X2APIC_EOI,
    LVTPC = const msr::IA32_X2APIC_LVT_PMI,
    COUNTER_MSR = const Field::CounterMsr as u64,
    STATUS_MSR = const Field::StatusMsr as u64,
    RESET_MSR = const Field::ResetMsr as u64,
);

// SAFETY: the assembly above defines it, read-only and padded to this size.
unsafe extern "C" {
    #[link_name = "vpmu_selftest_guest"]
    pub safe static CODE: [u8; CODE_SIZE];
}
