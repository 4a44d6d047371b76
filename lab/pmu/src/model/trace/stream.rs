//! Which packets an event causes, and in what order.

use super::control::{CYC, MTC, OS, TSC};
use super::packet::Packet;
use super::{Context, Event, Memory, Tracer};
use crate::model::clock::{CORE_TO_BUS_RATIO, TICKS_PER_CRYSTAL_CYCLE};

/// Stopping flushes the trace in units of this many bytes.
const FLUSH_SIZE: u64 = 8;

/// A tracer at one moment.
pub(super) struct Stream<'a, M> {
    pub(super) tracer: &'a mut Tracer,
    pub(super) context: &'a Context,
    pub(super) memory: &'a mut M,
}

impl<M: Memory> Stream<'_, M> {
    /// TraceEn was set. Software asks for a PSB+ by clearing the count of bytes.
    pub(super) fn start(&mut self) {
        if let Err(halt) = self.tracer.output.find_region(self.memory) {
            return self.tracer.halt(halt);
        }
        self.tracer.counted_until = self.context.executed;
        self.tracer.asleep = false;
        self.schedule_mtc();
        if self.tracer.bytes_since_psb == 0 {
            self.synchronize();
        } else {
            self.tell_time();
        }
    }

    /// TraceEn is being cleared. The cycles since the last CYC are left for the next start.
    pub(super) fn stop(&mut self) {
        self.count_cycles();
        while self.tracer.is_on() && !self.tracer.output.is_aligned_to(FLUSH_SIZE) {
            self.emit(Packet::Pad);
        }
    }

    pub(super) fn observe(&mut self, event: Event) {
        self.count_cycles();
        match event {
            Event::Time => self.keep_time(),
            Event::Cr3Write | Event::VmxTransition { concealed: false } => self.tell_cr3(),
            Event::VmcsLoad => self.tell_vmcs(),
            Event::Sleep => self.tracer.asleep = true,
            Event::VmxTransition { concealed: true } => {}
        }
        if self.tracer.bytes_since_psb >= self.tracer.control.bytes_per_psb() {
            self.synchronize();
        }
    }

    fn count_cycles(&mut self) {
        if self.tracer.control.has(CYC) {
            self.tracer.unreported_cycles += self.context.executed - self.tracer.counted_until;
        }
        self.tracer.counted_until = self.context.executed;
    }

    fn keep_time(&mut self) {
        if std::mem::take(&mut self.tracer.asleep) {
            self.tell_time();
        } else if self.context.time >= self.tracer.next_mtc {
            self.emit(Packet::Mtc(self.context.time / self.ticks_per_mtc()));
        }
        self.schedule_mtc();
    }

    fn ticks_per_mtc(&self) -> u64 {
        self.tracer.control.crystal_cycles_per_mtc() * u64::from(TICKS_PER_CRYSTAL_CYCLE)
    }

    fn schedule_mtc(&mut self) {
        self.tracer.next_mtc = if self.tracer.control.has(MTC) {
            (self.context.time + 1).next_multiple_of(self.ticks_per_mtc())
        } else {
            u64::MAX
        };
    }

    /// PSB+. The SDM leaves its order open; this is Skylake's, with the mode before the TSC.
    fn synchronize(&mut self) {
        if !self.tracer.is_on() {
            return;
        }
        self.tracer.bytes_since_psb = 0;
        self.emit(Packet::Psb);
        self.tell_cr3();
        self.tell_vmcs();
        self.tell_time();
        self.emit(Packet::PsbEnd);
    }

    fn tell_cr3(&mut self) {
        let Context { cr3, non_root, concealed, .. } = *self.context;
        if self.tracer.traces_ring(self.context) && self.tracer.control.has(OS) {
            self.emit(Packet::Pip { cr3, non_root: non_root && !concealed });
        }
    }

    fn tell_vmcs(&mut self) {
        if let Some(address) = self.context.vmcs
            && self.tracer.traces_ring(self.context)
            && !self.context.concealed
        {
            self.emit(Packet::Vmcs(address));
        }
    }

    fn tell_time(&mut self) {
        if self.tracer.control.has(TSC) {
            self.emit(Packet::Tsc(self.context.tsc));
        }
        if self.tracer.control.has(TSC | MTC) {
            let (time, ratio) = (self.context.time, u64::from(TICKS_PER_CRYSTAL_CYCLE));
            self.emit(Packet::Tma { crystal: time / ratio, fast_counter: time % ratio });
        }
        self.emit(Packet::Cbr(CORE_TO_BUS_RATIO));
    }

    fn emit(&mut self, packet: Packet) {
        let control = self.tracer.control;
        if packet.is_cyc_eligible()
            && control.has(CYC)
            && self.tracer.unreported_cycles >= control.least_cycles_per_cyc()
        {
            let cycles = std::mem::take(&mut self.tracer.unreported_cycles);
            self.emit(Packet::Cyc(cycles));
        }
        for byte in packet.bytes() {
            // STOP takes effect even within a packet.
            if !self.tracer.is_on() {
                return;
            }
            self.tracer.bytes_since_psb += 1;
            if let Err(halt) = self.tracer.output.put(byte, self.memory) {
                self.tracer.halt(halt);
            }
        }
    }
}
