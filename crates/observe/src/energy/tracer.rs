//! Chooses a tracer, and gives the runs of either kind in one form.

use std::io::ErrorKind;
use std::ops::Range;

use vpmu_core::Cr3Trace;

use super::pt::{Pt, PtTrace};
use crate::config::Tracer;
use crate::target::Target;
use vmm_error::{Context, Error, Remedy, Result};

/// A vCPU's time in one address space.
pub struct Turn {
    pub vcpu: u32,
    pub cpu: u32,
    /// `None` for turns that were dropped.
    pub address_space: Option<u64>,
    pub time: Range<u64>,
    pub ticks: u64,
}

pub enum Traces {
    /// The number counts the runs that the shim has dropped.
    Cr3(Vec<Cr3Trace>, u64),
    Pt(Vec<PtTrace>),
}

fn by_pt(target: &Target) -> Result<Traces> {
    const ACTION: &str = "trace with Intel PT";
    if target.pmu_mode.is_passthrough() {
        return Err(Error::new(format!("cannot {ACTION}: its interrupt comes through LVTPC, which passthrough gives to the guest"))
            .try_this("tracer=cr3, which works with passthrough"));
    }
    let pt = Pt::probe().cannot(ACTION).or_try("tracer=cr3")?;
    let traces =
        target.vcpu_threads.iter().map(|id| pt.trace(id.as_raw())).collect::<std::io::Result<_>>();
    let is_denied = traces.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    traces.map(Traces::Pt).cannot(ACTION).or_try(if is_denied {
        "run as root"
    } else {
        "tracer=cr3, or stop other users of PT"
    })
}

impl Traces {
    pub fn start(
        tracer: Tracer,
        target: &Target,
        trace_cr3: impl FnOnce() -> Result<Vec<Cr3Trace>>,
    ) -> Result<Self> {
        let by_cr3 = || trace_cr3().map(|traces| Self::Cr3(traces, 0));
        match tracer {
            Tracer::Cr3 => by_cr3(),
            Tracer::Pt => by_pt(target),
            Tracer::Auto => by_pt(target).or_else(|first| {
                by_cr3().map_err(|second| {
                    Error::new(format!("{first}; {second}"))
                        .try_this(second.remedy().unwrap_or("tracer=cr3"))
                })
            }),
        }
    }

    pub fn kind(&self) -> Tracer {
        match self {
            Self::Cr3(..) => Tracer::Cr3,
            Self::Pt(_) => Tracer::Pt,
        }
    }

    /// Ends the turns that are going on, so that the next drain has them.
    pub fn flush(&mut self, kick_vcpus: impl FnOnce()) -> Result<()> {
        match self {
            Self::Cr3(..) => kick_vcpus(),
            Self::Pt(traces) => {
                traces.iter_mut().try_for_each(PtTrace::flush).cannot("flush Intel PT")?
            }
        }
        Ok(())
    }

    /// `now` is the TSC.
    pub fn drain(&mut self, now: u64, mut sink: impl FnMut(Turn)) -> Result<()> {
        match self {
            Self::Cr3(traces, dropped) => (0..).zip(traces).try_for_each(|(vcpu, trace)| {
                Ok(trace.drain(|run| {
                    let cpu = run.cpu;
                    if run.dropped_runs > 0 {
                        *dropped += u64::from(run.dropped_runs);
                        let time = run.start.saturating_sub(run.dropped_cycles)..run.start;
                        sink(Turn {
                            vcpu,
                            cpu,
                            address_space: None,
                            time,
                            ticks: run.dropped_cycles,
                        });
                    }
                    let address_space = Some(run.address_space);
                    sink(Turn {
                        vcpu,
                        cpu,
                        address_space,
                        time: run.start..run.end,
                        ticks: run.cycles,
                    });
                })?)
            }),
            Self::Pt(traces) => {
                for (vcpu, trace) in (0..).zip(traces) {
                    trace.drain(now, |cpu, run| {
                        let ticks = run.end - run.start;
                        sink(Turn {
                            vcpu,
                            cpu,
                            address_space: Some(run.cr3),
                            time: run.start..run.end,
                            ticks,
                        });
                    });
                }
                Ok(())
            }
        }
    }

    /// The runs that the shim has dropped, or the holes in PT.
    pub fn losses(&self) -> u64 {
        match self {
            Self::Cr3(_, dropped) => *dropped,
            Self::Pt(traces) => traces.iter().map(PtTrace::gaps).sum(),
        }
    }
}
