//! Estimates the time since the last TSC packet from TMA, MTC, CBR and CYC packets.

/// How the traced CPU's clocks relate. What is unknown is 0, and makes times coarser.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Clocks {
    /// An MTC comes every 2^`mtc_period` ticks of the crystal clock: perf's term of that name.
    pub mtc_period: u8,
    /// The numerator of the TSC's ratio to the crystal clock, CPUID.15H:EBX.
    pub tsc_ctc_numerator: u32,
    /// Its denominator, CPUID.15H:EAX.
    pub tsc_ctc_denominator: u32,
    /// The TSC's ratio to the bus clock, bits 15:8 of MSR_PLATFORM_INFO.
    pub max_nonturbo_ratio: u8,
}

/// The width of IA32_RTIT_CTL.MTCFreq allows no more.
const LONGEST_MTC_PERIOD: u8 = 15;
/// The CPU drops an MTC now and then, so two periods may pass between them while it runs.
const USUAL_PERIODS: u8 = 2;
/// TSC ticks by which even the best estimate may miss.
const LEAST_TOLERANCE: u64 = 1024;

/// Sums of MTCs and CYCs. They are turned into time only when a run ends, which is far rarer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ticks {
    cycles: u64,
    cycles_at_mtc: u64,
    cycles_at_previous_mtc: u64,
    /// MTC periods since the TMA.
    periods: u64,
    /// How many of them the last MTC added.
    last_step: u8,
    last_ctc: u8,
    /// The bits of `last_ctc` that are known. A TMA lacks the high ones if the period is long.
    known_bits: u8,
}

impl Ticks {
    #[inline]
    pub fn add_cycles(&mut self, cycles: u64) {
        self.cycles = self.cycles.wrapping_add(cycles);
    }

    #[inline]
    pub fn add_mtc(&mut self, ctc: u8) {
        self.last_step = ctc.wrapping_sub(self.last_ctc) & self.known_bits;
        self.periods += u64::from(self.last_step);
        (self.last_ctc, self.known_bits) = (ctc, u8::MAX);
        (self.cycles_at_previous_mtc, self.cycles_at_mtc) = (self.cycles_at_mtc, self.cycles);
    }

    /// The payload of the next MTC, if none is dropped.
    #[inline]
    pub fn next_ctc(&self) -> Option<u8> {
        (self.known_bits == u8::MAX).then(|| self.last_ctc.wrapping_add(1))
    }

    /// Adds consecutive MTCs from [`Self::next_ctc`] on, and the cycles up to the last of them, of
    /// which `last_cycles` are in its period.
    #[inline]
    pub fn add_series(&mut self, mtcs: u64, cycles: u64, last_cycles: u64) {
        if mtcs == 0 {
            return;
        }
        self.add_cycles(cycles);
        self.cycles_at_previous_mtc =
            if mtcs == 1 { self.cycles_at_mtc } else { self.cycles.wrapping_sub(last_cycles) };
        self.cycles_at_mtc = self.cycles;
        self.periods += mtcs;
        (self.last_step, self.last_ctc) = (1, self.last_ctc.wrapping_add(mtcs.to_le_bytes()[0]));
    }
}

/// A ratio in 32.32 fixed point, which spares a division at each use.
#[derive(Clone, Copy, Debug)]
struct Ratio(u64);

impl Ratio {
    fn new(numerator: u64, denominator: u64) -> Option<Self> {
        let shifted = numerator.checked_mul(1 << 32)?;
        // Rounded up, so that a product that should be whole does not fall just short.
        (numerator != 0 && denominator != 0).then(|| Self(shifted.div_ceil(denominator)))
    }

    fn times(self, count: u64) -> u64 {
        u64::try_from((u128::from(count) * u128::from(self.0)) >> 32).unwrap_or(u64::MAX)
    }
}

/// Where a TMA puts its TSC packet within an MTC period.
#[derive(Clone, Copy, Debug)]
struct Phase {
    tsc_per_ctc: Ratio,
    ctc: u64,
    fast_counter: u64,
    /// The length of an MTC period in TSC ticks.
    period: u64,
}

/// Measures host TSC ticks since the last TSC packet. A guest's offset and scaling do not apply.
#[derive(Clone, Debug)]
pub(crate) struct Stopwatch {
    pub ticks: Ticks,
    mtc_period: u8,
    max_nonturbo_ratio: u8,
    tsc_per_ctc: Option<Ratio>,
    tsc_per_cycle: Option<Ratio>,
    cycles_at_tsc: u64,
    /// Without it, MTCs cannot be placed.
    phase: Option<Phase>,
}

impl Stopwatch {
    pub fn new(clocks: Clocks) -> Self {
        let ratio = Ratio::new(clocks.tsc_ctc_numerator.into(), clocks.tsc_ctc_denominator.into());
        Self {
            ticks: Ticks::default(),
            mtc_period: clocks.mtc_period,
            max_nonturbo_ratio: clocks.max_nonturbo_ratio,
            tsc_per_ctc: ratio.filter(|_| clocks.mtc_period <= LONGEST_MTC_PERIOD),
            tsc_per_cycle: None,
            cycles_at_tsc: 0,
            phase: None,
        }
    }

    pub fn restart(&mut self) {
        self.cycles_at_tsc = self.ticks.cycles;
        self.phase = None;
    }

    pub fn align(&mut self, ctc: u16, fast_counter: u16) {
        let (Some(tsc_per_ctc), None) = (self.tsc_per_ctc, self.phase) else { return };
        let low_bits = |value: u16| (value >> self.mtc_period).to_le_bytes()[0];
        self.ticks = Ticks {
            periods: 0,
            last_step: 0,
            last_ctc: low_bits(ctc),
            known_bits: low_bits(u16::MAX),
            ..self.ticks
        };
        self.phase = Some(Phase {
            tsc_per_ctc,
            ctc: u64::from(ctc) % (1 << self.mtc_period),
            fast_counter: fast_counter.into(),
            period: tsc_per_ctc.times(1 << self.mtc_period),
        });
    }

    pub fn set_core_ratio(&mut self, ratio: u8) {
        self.tsc_per_cycle = Ratio::new(self.max_nonturbo_ratio.into(), ratio.into());
    }

    /// All cycles so far, modulo 2^64.
    pub fn cycles(&self) -> u64 {
        self.ticks.cycles
    }

    pub fn follows_mtc(&self) -> bool {
        self.phase.is_some()
    }

    #[inline]
    pub fn elapsed(&self) -> u64 {
        self.elapsed_from(self.ticks.periods, self.ticks.cycles_at_mtc)
    }

    /// The time for which tracing was surely on, given that a TSC packet comes next.
    ///
    /// When tracing restarts, the first MTC can precede the TSC packet, and so span the pause.
    pub fn elapsed_before_pause(&self) -> u64 {
        let Ticks { periods, last_step, cycles_at_previous_mtc, .. } = self.ticks;
        if last_step <= USUAL_PERIODS {
            return self.elapsed();
        }
        self.elapsed_from(periods - u64::from(last_step), cycles_at_previous_mtc)
    }

    /// How far the estimate can lag if tracing never paused. `None` if there is no estimate.
    pub fn tolerance(&self) -> Option<u64> {
        let Ticks { cycles, cycles_at_mtc, .. } = self.ticks;
        let counts_cycles = self.tsc_per_cycle.is_some() && cycles != self.cycles_at_tsc;
        let tolerance = match self.phase {
            Some(phase) if counts_cycles && cycles != cycles_at_mtc => phase.period / 2,
            Some(phase) => phase.period * u64::from(USUAL_PERIODS),
            None if counts_cycles => self.elapsed() / 8,
            None => return None,
        };
        Some(tolerance.max(LEAST_TOLERANCE))
    }

    #[inline]
    fn elapsed_from(&self, periods: u64, cycles_at_mtc: u64) -> u64 {
        let since = |cycles: u64| self.ticks.cycles.wrapping_sub(cycles);
        let Some(phase) = self.phase else {
            return self.tsc_per_cycle.map_or(0, |rate| rate.times(since(self.cycles_at_tsc)));
        };
        let (at_mtc, cycles) = if periods == 0 {
            (0, since(self.cycles_at_tsc))
        } else {
            let ctc = periods.saturating_mul(1 << self.mtc_period) - phase.ctc;
            (phase.tsc_per_ctc.times(ctc).saturating_sub(phase.fast_counter), since(cycles_at_mtc))
        };
        let rate = self.tsc_per_cycle.or_else(|| self.measured_rate(phase));
        let since_mtc = rate.map_or(0, |rate| rate.times(cycles));
        at_mtc.saturating_add(since_mtc.min(phase.period * u64::from(USUAL_PERIODS)))
    }

    /// TSC ticks per cycle between the last two MTCs.
    fn measured_rate(&self, phase: Phase) -> Option<Ratio> {
        let Ticks { periods, last_step, cycles_at_mtc, cycles_at_previous_mtc, .. } = self.ticks;
        let both_follow_the_tma = periods > last_step.into();
        let cycles = cycles_at_mtc.wrapping_sub(cycles_at_previous_mtc);
        Ratio::new(phase.period * u64::from(last_step), cycles).filter(|_| both_follow_the_tma)
    }
}
