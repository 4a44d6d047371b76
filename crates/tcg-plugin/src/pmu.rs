//! Version 2 of Intel's architectural PMU, over counts of instructions and branches.
//!
//! Every instruction takes one cycle. A plugin cannot raise #GP, so reserved bits are dropped.

const GENERAL: u32 = 8;
const FIXED: u32 = 3;
const COUNTER_BITS: u32 = 48;
const COUNTER_MASK: u64 = (1 << COUNTER_BITS) - 1;
/// The bit of the first fixed counter in the global registers.
const FIXED_BASE: u32 = 32;
const ALL_GENERAL: u64 = (1 << GENERAL) - 1;
const ALL_COUNTERS: u64 = ALL_GENERAL | ((1 << FIXED) - 1) << FIXED_BASE;

const IA32_PMC0: u32 = 0xc1;
const IA32_PERFEVTSEL0: u32 = 0x186;
const IA32_FIXED_CTR0: u32 = 0x309;
const IA32_FIXED_CTR_CTRL: u32 = 0x38d;
const IA32_PERF_GLOBAL_STATUS: u32 = 0x38e;
const IA32_PERF_GLOBAL_CTRL: u32 = 0x38f;
const IA32_PERF_GLOBAL_OVF_CTRL: u32 = 0x390;

const EVENTSEL_USER: u64 = 1 << 16;
const EVENTSEL_KERNEL: u64 = 1 << 17;
const EVENTSEL_INTERRUPT: u64 = 1 << 20;
const EVENTSEL_ENABLE: u64 = 1 << 22;
/// The event, its mask, and the edge, invert and threshold fields, which would all change it.
const EVENTSEL_EVENT: u64 = 0xff84_ffff;

const CORE_CYCLES: u64 = 0x003c;
const REFERENCE_CYCLES: u64 = 0x013c;
const INSTRUCTIONS: u64 = 0x00c0;
const BRANCHES: u64 = 0x00c4;

/// CPUID's leaf 0xA. Of its seven events, cache references, cache misses and branch misses are absent.
pub const CPUID_LEAF: [u32; 4] =
    [2 | GENERAL << 8 | COUNTER_BITS << 16 | 7 << 24, 0b101_1000, 0, FIXED | COUNTER_BITS << 5];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ring {
    User,
    Kernel,
}

impl Ring {
    pub const BOTH: [Self; 2] = [Self::User, Self::Kernel];

    /// QEMU does not tell a block's privilege, so the upper half of the addresses is the kernel's.
    pub fn of(address: u64) -> Self {
        if address.cast_signed() < 0 { Self::Kernel } else { Self::User }
    }

    fn eventsel_bit(self) -> u64 {
        if self == Self::User { EVENTSEL_USER } else { EVENTSEL_KERNEL }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events {
    pub instructions: u64,
    pub branches: u64,
}

impl Events {
    fn selected_by(self, eventsel: u64) -> Option<u64> {
        match eventsel & EVENTSEL_EVENT {
            CORE_CYCLES | REFERENCE_CYCLES | INSTRUCTIONS => Some(self.instructions),
            BRANCHES => Some(self.branches),
            _ => None,
        }
    }
}

/// One of the PMU's MSRs. The fixed counters are numbered after the general ones.
#[derive(Clone, Copy, Debug)]
pub enum Register {
    Counter(usize),
    FixedCounter(usize),
    Eventsel(usize),
    FixedCtrl,
    GlobalStatus,
    GlobalCtrl,
    GlobalOvfCtrl,
}

impl Register {
    pub fn from_msr(number: u32) -> Option<Self> {
        let within =
            |first, count| Some(number.checked_sub(first).filter(|&i| i < count)? as usize);
        match number {
            IA32_FIXED_CTR_CTRL => Some(Self::FixedCtrl),
            IA32_PERF_GLOBAL_STATUS => Some(Self::GlobalStatus),
            IA32_PERF_GLOBAL_CTRL => Some(Self::GlobalCtrl),
            IA32_PERF_GLOBAL_OVF_CTRL => Some(Self::GlobalOvfCtrl),
            _ => (within(IA32_PMC0, GENERAL).map(Self::Counter))
                .or(within(IA32_PERFEVTSEL0, GENERAL).map(Self::Eventsel))
                .or(within(IA32_FIXED_CTR0, FIXED)
                    .map(|i| Self::FixedCounter(GENERAL as usize + i))),
        }
    }

    /// The counter that RDPMC reads for this ECX.
    pub fn from_rdpmc(ecx: u32) -> Option<Self> {
        const IS_FIXED: u32 = 1 << 30;
        match ecx.checked_sub(IS_FIXED) {
            None if ecx < GENERAL => Self::from_msr(IA32_PMC0 + ecx),
            Some(index @ ..FIXED) => Self::from_msr(IA32_FIXED_CTR0 + index),
            _ => None,
        }
    }
}

/// One vCPU's PMU.
#[derive(Debug)]
pub struct Pmu {
    /// The general counters, and then the fixed ones.
    counters: [u64; (GENERAL + FIXED) as usize],
    eventsels: [u64; GENERAL as usize],
    fixed_ctrl: u64,
    global_ctrl: u64,
    global_status: u64,
}

impl Default for Pmu {
    fn default() -> Self {
        Self {
            counters: Default::default(),
            eventsels: Default::default(),
            fixed_ctrl: 0,
            global_ctrl: ALL_GENERAL,
            global_status: 0,
        }
    }
}

/// A counter that is counting.
struct Running {
    place: usize,
    global_bit: u64,
    eventsel: u64,
}

/// The event that a value of an event selector enables, if the PMU does not count it.
pub fn unknown_event(eventsel: u64) -> Option<u64> {
    let is_unknown = Events::default().selected_by(eventsel).is_none();
    (is_unknown && eventsel & EVENTSEL_ENABLE != 0).then_some(eventsel & EVENTSEL_EVENT)
}

impl Pmu {
    /// A fixed counter is described by the selector that would count the same.
    fn running_in(&self, ring: Ring) -> impl Iterator<Item = Running> + use<> {
        let (fixed_ctrl, global_ctrl) = (self.fixed_ctrl, self.global_ctrl);
        let fixed = (0..FIXED).map(move |index| {
            let flags = [(0, EVENTSEL_KERNEL), (1, EVENTSEL_USER), (3, EVENTSEL_INTERRUPT)];
            let flags = flags.map(|(bit, flag)| (fixed_ctrl >> (4 * index + bit) & 1) * flag);
            (FIXED_BASE + index, INSTRUCTIONS | EVENTSEL_ENABLE | flags.iter().sum::<u64>())
        });
        let needed = EVENTSEL_ENABLE | ring.eventsel_bit();
        ((0..).zip(self.eventsels).chain(fixed).enumerate())
            .map(|(place, (bit, eventsel))| Running { place, global_bit: 1 << bit, eventsel })
            .filter(move |one| global_ctrl & one.global_bit != 0 && one.eventsel & needed == needed)
    }

    /// Counts some events, and says whether they cause a PMI.
    pub fn advance(&mut self, ring: Ring, events: Events) -> bool {
        let mut interrupts = false;
        for Running { place, global_bit, eventsel } in self.running_in(ring) {
            let sum = self.counters[place] + events.selected_by(eventsel).unwrap_or(0);
            self.counters[place] = sum & COUNTER_MASK;
            if sum > COUNTER_MASK {
                self.global_status |= global_bit;
                interrupts |= eventsel & EVENTSEL_INTERRUPT != 0;
            }
        }
        interrupts
    }

    /// No PMI is due before one of the rings has run as many instructions as this gives for it.
    pub fn budget(&self, ring: Ring) -> u64 {
        let interrupting =
            self.running_in(ring).filter(|one| one.eventsel & EVENTSEL_INTERRUPT != 0);
        let share = |Running { place, eventsel, .. }| {
            let rings = (eventsel & (EVENTSEL_USER | EVENTSEL_KERNEL)).count_ones();
            (COUNTER_MASK + 1 - self.counters[place]).div_ceil(rings.into())
        };
        interrupting.map(share).min().unwrap_or(u64::MAX)
    }

    pub fn read(&self, register: Register) -> u64 {
        match register {
            Register::Counter(place) | Register::FixedCounter(place) => self.counters[place],
            Register::Eventsel(index) => self.eventsels[index],
            Register::FixedCtrl => self.fixed_ctrl,
            Register::GlobalStatus => self.global_status,
            Register::GlobalCtrl => self.global_ctrl,
            Register::GlobalOvfCtrl => 0,
        }
    }

    pub fn write(&mut self, register: Register, value: u64) {
        match register {
            Register::Counter(place) => {
                let sign_extended = ((value << 32).cast_signed() >> 32).cast_unsigned();
                self.counters[place] = sign_extended & COUNTER_MASK;
            }
            Register::FixedCounter(place) => self.counters[place] = value & COUNTER_MASK,
            Register::Eventsel(index) => self.eventsels[index] = value & u64::from(u32::MAX),
            Register::FixedCtrl => self.fixed_ctrl = value % (1 << (4 * FIXED)),
            Register::GlobalStatus => {}
            Register::GlobalCtrl => self.global_ctrl = value & ALL_COUNTERS,
            Register::GlobalOvfCtrl => self.global_status &= !value,
        }
    }
}
