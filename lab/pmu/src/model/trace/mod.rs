//! Intel Processor Trace: time, address spaces and VMX transitions, but no control flow.
//!
//! Output goes through ToPA only, and is never late or lost. There is no filter but by ring.

mod control;
mod packet;
mod stream;
#[cfg(test)]
mod tests;
mod topa;

use std::ops::RangeInclusive;

pub use control::cpuid_leaf;
use control::{Control, OS, TRACE, USER};
use stream::Stream;
pub use topa::Memory;
use topa::{Halt, Output};
use x86::msr;

use super::{GeneralProtection, within_mask};

// The bits of `IA32_RTIT_STATUS`.
const CONTEXT_ENABLED: u64 = 1 << 1;
const TRIGGER_ENABLED: u64 = 1 << 2;
const ERROR: u64 = 1 << 4;
const STOPPED: u64 = 1 << 5;
const BYTE_COUNT_SHIFT: u32 = 32;
const BYTE_COUNT: u64 = 0x1_ffff << BYTE_COUNT_SHIFT;

/// A model-specific register of Intel PT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// `IA32_RTIT_CTL`.
    Control,
    /// `IA32_RTIT_STATUS`.
    Status,
    /// `IA32_RTIT_OUTPUT_BASE`.
    OutputBase,
    /// `IA32_RTIT_OUTPUT_MASK_PTRS`.
    OutputPointers,
    /// `IA32_RTIT_CR3_MATCH` or an end of an address range, none of which exist.
    Filter,
}

impl Register {
    /// The register with this MSR number, unless the number is none of Intel PT's.
    pub fn from_msr(number: u32) -> Option<Self> {
        const CR3_MATCH: u32 = 0x572;
        const ADDRESS_RANGES: RangeInclusive<u32> = 0x580..=0x587;
        match number {
            msr::MSR_IA32_RTIT_CTL => Some(Self::Control),
            msr::MSR_IA32_RTIT_STATUS => Some(Self::Status),
            msr::MSR_IA32_RTIT_OUTPUT_BASE => Some(Self::OutputBase),
            msr::MSR_IA32_RTIT_OUTPUT_MASK_PTRS => Some(Self::OutputPointers),
            _ => (number == CR3_MATCH || ADDRESS_RANGES.contains(&number)).then_some(Self::Filter),
        }
    }
}

/// The state of a CPU, just after an event.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context {
    /// The ticks since power-on, which the crystal follows.
    pub time: u64,
    /// Those that this CPU has executed.
    pub executed: u64,
    /// What RDTSC would give, with a guest's scale and offset.
    pub tsc: u64,
    /// The CPL is above 0.
    pub user: bool,
    /// CR3.
    pub cr3: u64,
    /// The address of the current VMCS.
    pub vmcs: Option<u64>,
    /// A guest runs.
    pub non_root: bool,
    /// It does so under the execution control that conceals VMX from PT.
    pub concealed: bool,
}

/// What may cause packets.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The CPU is awake, and time has passed. It is owed before a tick whenever it is due.
    Time,
    /// MOV to CR3, or a task switch.
    Cr3Write,
    /// A successful VMPTRLD.
    VmcsLoad,
    /// A VM entry or exit.
    VmxTransition {
        /// The entry or exit controls conceal it.
        concealed: bool,
    },
    /// HLT or MWAIT. The next [`Time`](Self::Time) is the wake-up.
    Sleep,
}

/// One logical CPU's trace unit.
#[derive(Debug, Default)]
pub struct Tracer {
    control: Control,
    /// The Error and Stopped bits of the status.
    halts: u64,
    output: Output,
    bytes_since_psb: u64,
    unreported_cycles: u64,
    /// The CPU's executed ticks when those were last brought up to date.
    counted_until: u64,
    next_mtc: u64,
    asleep: bool,
}

impl Tracer {
    /// TriggerEn: whether [`observe`](Self::observe) has anything to do.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.control.has(TRACE) && self.halts == 0
    }

    /// Whether, while it is on, [`Event::Time`] would cause a packet.
    pub fn is_due(&self, time: u64) -> bool {
        self.asleep || time >= self.next_mtc
    }

    /// Writes the packets of an event.
    pub fn observe(&mut self, event: Event, context: &Context, memory: &mut impl Memory) {
        if self.is_on() {
            Stream { tracer: self, context, memory }.observe(event);
        }
    }

    /// Whether a region that asks for a PMI has filled since the last call.
    pub fn take_pmi(&mut self) -> bool {
        std::mem::take(&mut self.output.wants_pmi)
    }

    /// RDMSR, which runs in ring 0.
    pub fn read(&self, register: Register) -> Result<u64, GeneralProtection> {
        let flag = |flag: u64, set: bool| if set { flag } else { 0 };
        match register {
            Register::Control => Ok(self.control.0),
            Register::Status => Ok(flag(CONTEXT_ENABLED, self.control.has(TRACE | OS))
                | flag(TRIGGER_ENABLED, self.is_on())
                | self.halts
                | self.bytes_since_psb << BYTE_COUNT_SHIFT & BYTE_COUNT),
            Register::OutputBase => Ok(self.output.base()),
            Register::OutputPointers => Ok(self.output.pointers()),
            Register::Filter => Err(GeneralProtection),
        }
    }

    /// WRMSR. While TraceEn is set, the only change allowed is one that clears it.
    pub fn write(
        &mut self,
        register: Register,
        value: u64,
        context: &Context,
        memory: &mut impl Memory,
    ) -> Result<(), GeneralProtection> {
        match register {
            Register::Control => self.set_control(Control::new(value)?, context, memory)?,
            Register::Filter => return Err(GeneralProtection),
            _ if self.control.has(TRACE) => return Err(GeneralProtection),
            Register::Status => {
                let ignored = CONTEXT_ENABLED | TRIGGER_ENABLED;
                within_mask(value, ignored | ERROR | STOPPED | BYTE_COUNT)?;
                self.halts = value & (ERROR | STOPPED);
                self.bytes_since_psb = value >> BYTE_COUNT_SHIFT;
            }
            Register::OutputBase => self.output.set_base(value)?,
            Register::OutputPointers => self.output.set_pointers(value),
        }
        Ok(())
    }

    fn set_control(
        &mut self,
        control: Control,
        context: &Context,
        memory: &mut impl Memory,
    ) -> Result<(), GeneralProtection> {
        if self.control.has(TRACE) && control.has(TRACE) {
            return if control == self.control { Ok(()) } else { Err(GeneralProtection) };
        }
        if self.is_on() {
            Stream { tracer: self, context, memory }.stop();
        }
        self.control = control;
        if self.is_on() {
            Stream { tracer: self, context, memory }.start();
        }
        Ok(())
    }

    /// ContextEn.
    fn traces_ring(&self, context: &Context) -> bool {
        self.control.has(if context.user { USER } else { OS })
    }

    fn halt(&mut self, halt: Halt) {
        self.halts |= match halt {
            Halt::Stopped => STOPPED,
            Halt::Error => ERROR,
        };
    }
}
