//! A model of a CPU that writes a trace, and so knows the true time of everything in it.

use fastrand::Rng;
use pt_decoder::{Clocks, GuestClock};

pub const CLOCKS: Clocks = Clocks {
    mtc_period: 3,
    tsc_ctc_numerator: 100,
    tsc_ctc_denominator: 1,
    max_nonturbo_ratio: 24,
};
pub const PSB: &[u8] = b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";
pub const OVF: &[u8] = &[0x02, 0xf3];

pub struct Cpu {
    pub trace: Vec<u8>,
    pub clocks: Clocks,
    /// The host's TSC. Adding to it is time in which tracing is off.
    pub now: u64,
    pub guest_clock: GuestClock,
    pub core_ratio: u8,
    pub emits_cyc: bool,
    /// Whether a PSB+ has its PIP first, as a Skylake's does.
    pub pip_before_tsc: bool,
    space: (u64, bool),
    vmcs: Option<u64>,
    /// Cycles that no CYC has told of, times the non-turbo ratio.
    untold: u64,
}

impl Cpu {
    /// Starts tracing in the host, with CR3 0x1000.
    pub fn start(now: u64) -> Self {
        let mut cpu = Self::idle(CLOCKS, now);
        cpu.psb();
        cpu
    }

    pub fn idle(clocks: Clocks, now: u64) -> Self {
        Self {
            trace: Vec::new(),
            clocks,
            now,
            guest_clock: GuestClock::with_offset(0),
            core_ratio: 2 * clocks.max_nonturbo_ratio,
            emits_cyc: true,
            pip_before_tsc: false,
            space: (0x1000, false),
            vmcs: None,
            untold: 0,
        }
    }

    pub fn emit(&mut self, bytes: &[u8]) -> &mut Self {
        self.trace.extend_from_slice(bytes);
        self
    }

    pub fn run(&mut self, ticks: u64) -> &mut Self {
        let end = self.now + ticks;
        loop {
            let period = self.clocks.mtc_period;
            let next_mtc = self.tsc_at(((self.ctc() >> period) + 1) << period);
            self.untold += (next_mtc.min(end) - self.now) * u64::from(self.core_ratio);
            self.now = next_mtc.min(end);
            if next_mtc > end {
                return self;
            }
            self.mtc();
        }
    }

    pub fn pause(&mut self, ticks: u64) -> &mut Self {
        self.now += ticks;
        self
    }

    pub fn mtc(&mut self) -> &mut Self {
        let ctc = self.ctc() >> self.clocks.mtc_period;
        self.cyc().field(&[0x59], ctc, 1)
    }

    pub fn pip(&mut self, cr3: u64, non_root: bool) -> &mut Self {
        self.space = (cr3, non_root);
        self.cyc().field(&[0x02, 0x43], cr3 >> 4 | u64::from(non_root), 6)
    }

    pub fn vmcs(&mut self, vmcs: u64) -> &mut Self {
        self.vmcs = Some(vmcs);
        self.cyc().field(&[0x02, 0xc8], vmcs >> 12, 5)
    }

    /// TSC, TMA and CBR.
    pub fn timestamp(&mut self) -> &mut Self {
        let clock = if self.space.1 { self.guest_clock } else { GuestClock::with_offset(0) };
        let scaled = (u128::from(self.now) * u128::from(clock.multiplier)) >> 48;
        let tsc = u64::try_from(scaled).unwrap().wrapping_add(clock.offset);
        let tma = self.ctc() & 0xffff | (self.now - self.tsc_at(self.ctc())) << 24;
        let ratio = self.core_ratio.into();
        self.cyc().field(&[0x19], tsc, 7).field(&[0x02, 0x73], tma, 5).field(
            &[0x02, 0x03],
            ratio,
            2,
        )
    }

    pub fn psb(&mut self) -> &mut Self {
        let (cr3, non_root) = self.space;
        self.emit(PSB);
        if self.pip_before_tsc {
            self.pip(cr3, non_root).timestamp();
        } else {
            self.timestamp().pip(cr3, non_root);
        }
        if let Some(vmcs) = self.vmcs {
            self.vmcs(vmcs);
        }
        self.emit(&[0x02, 0x23])
    }

    /// A vCPU thread under `branch=0`: `switches` changes of address space, about `spacing` ticks
    /// apart, among PADs and pauses. Returns the true time of each.
    pub fn run_vcpu(&mut self, rng: &mut Rng, switches: u64, spacing: u64) -> Vec<u64> {
        let mut last_psb = self.trace.len();
        let mut times = Vec::new();
        for index in 0..switches {
            self.run(rng.u64(1..2 * spacing)).pip((index + 2) << 12, index % 4 != 0);
            times.push(self.now);
            self.emit(&[0; 7][..rng.usize(..8)]);
            if index % 32 == 0 {
                self.run(spacing).cyc().pause(rng.u64(..1 << 24)).timestamp();
            }
            if self.trace.len() - last_psb > 16 << 10 {
                last_psb = self.run(spacing).psb().trace.len();
            }
        }
        times
    }

    /// Some `bytes` of random TNTs and TIPs, four to one, with an MTC for every 50 or so.
    pub fn run_branches(&mut self, rng: &mut Rng, bytes: usize) {
        let end = self.trace.len() + bytes;
        while self.trace.len() < end {
            match rng.u32(..4000) {
                0 => self.psb(),
                1..16 => self.pip(rng.u64(1..1 << 20) << 12, false),
                16..500 => self.field(&[0x2d], rng.u64(..), 2),
                500..750 => self.field(&[0x4d], rng.u64(..), 4),
                750..800 => self.field(&[0x6d], rng.u64(..), 6),
                800..1000 => self.emit(&[0]),
                _ => self.emit(&[rng.u8(2..128) << 1]),
            };
            self.run(16);
        }
    }

    pub fn cyc(&mut self) -> &mut Self {
        let ratio = u64::from(self.clocks.max_nonturbo_ratio);
        let cycles = self.untold / ratio;
        self.untold %= ratio;
        if self.emits_cyc && cycles > 0 {
            let mut rest = cycles >> 5;
            self.field(&[], cycles << 3 | u64::from(rest != 0) << 2 | 0b11, 1);
            while rest != 0 {
                self.field(&[], rest << 1 | u64::from(rest >> 7 != 0), 1);
                rest >>= 7;
            }
        }
        self
    }

    fn field(&mut self, opcode: &[u8], value: u64, length: usize) -> &mut Self {
        self.emit(opcode).emit(&value.to_le_bytes()[..length])
    }

    fn ctc(&self) -> u64 {
        self.now * u64::from(self.clocks.tsc_ctc_denominator)
            / u64::from(self.clocks.tsc_ctc_numerator)
    }

    fn tsc_at(&self, ctc: u64) -> u64 {
        (ctc * u64::from(self.clocks.tsc_ctc_numerator))
            .div_ceil(self.clocks.tsc_ctc_denominator.into())
    }
}
