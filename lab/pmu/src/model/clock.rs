//! The machine's clocks. The TSC and the cores both run at 3.5 GHz, one cycle to a tick.

const CRYSTAL_HZ: u32 = 25_000_000;
const BUS_HZ: u64 = 100_000_000;

pub(super) const TICKS_PER_CRYSTAL_CYCLE: u32 = 140;
pub(super) const TICKS_PER_SECOND: u64 = CRYSTAL_HZ as u64 * TICKS_PER_CRYSTAL_CYCLE as u64;
pub(super) const CORE_TO_BUS_RATIO: u64 = TICKS_PER_SECOND / BUS_HZ;

/// EAX, EBX, ECX and EDX of CPUID leaf 0x15.
pub const CPUID_LEAF: [u32; 4] = [1, TICKS_PER_CRYSTAL_CYCLE, CRYSTAL_HZ, 0];

/// `MSR_PLATFORM_INFO`. It gives no minimum ratio, so Linux looks for no P-states.
pub const PLATFORM_INFO: u64 = CORE_TO_BUS_RATIO << 8;
