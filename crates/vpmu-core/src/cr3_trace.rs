//! The shim's trace of a vCPU's address spaces. It works on Intel and AMD, in any mode.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;

use crate::{Error, abi};

/// A vCPU's time in one address space on one of the host's CPUs, in cycles of the host's TSC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(C)]
pub struct Cr3Run {
    /// CR3, without its PCID and its flags.
    pub address_space: u64,
    /// Its first entry.
    pub start: u64,
    /// Its last exit.
    pub end: u64,
    /// Those between the two that were spent in the guest.
    pub cycles: u64,
    /// Those of the runs that were dropped.
    pub dropped_cycles: u64,
    /// The runs just before this one that found the ring full.
    pub dropped_runs: u32,
    /// The host's CPU.
    pub cpu: u32,
}

/// A host's ability to trace.
#[derive(Clone, Copy, Debug)]
pub struct Cr3Tracer {
    /// A later shim's may be larger than ours.
    run_size: usize,
}

impl Cr3Tracer {
    /// Takes `/dev/kvm`. It needs the shim, and a CPU with nested paging.
    pub fn probe(kvm: &impl AsRawFd) -> Option<Self> {
        let run_size = abi::check_extension(kvm, abi::KVM_CAP_VPMU_CR3).ok()? as usize;
        (run_size >= size_of::<Cr3Run>()).then_some(Self { run_size })
    }

    /// Traps the vCPU's writes to CR3 until the result is dropped. Call it on that vCPU's thread,
    /// outside `KVM_RUN`. A vCPU with nested virtualization is refused.
    pub fn start(self, vcpu: &impl AsRawFd) -> Result<Cr3Trace, Error> {
        const RUNS_PER_READ: usize = 512;
        let file =
            abi::cr3_trace_file(vcpu).map_err(Error::during("trace a vCPU's address spaces"))?;
        Ok(Cr3Trace {
            file,
            run_size: self.run_size,
            buffer: vec![0; RUNS_PER_READ * self.run_size],
        })
    }
}

/// A ring of 32,768 runs. A run arrives when CR3 changes, and when the vCPU's thread leaves `KVM_RUN`
/// or its CPU.
#[derive(Debug)]
pub struct Cr3Trace {
    file: File,
    run_size: usize,
    buffer: Vec<u8>,
}

impl Cr3Trace {
    /// Takes what has arrived, on any thread. It makes no system call but `read`, and never waits.
    pub fn drain(&mut self, mut sink: impl FnMut(Cr3Run)) -> Result<(), Error> {
        // Bounded, as a guest can fill the ring as fast as it is emptied.
        const MAX_READS: usize = 128;
        for _ in 0..MAX_READS {
            let length =
                self.file.read(&mut self.buffer).map_err(Error::during("read a vCPU's trace"))?;
            for run in self.buffer[..length].chunks_exact(self.run_size) {
                // SAFETY: the chunk is at least as large, and any bytes make a valid run.
                sink(unsafe { run.as_ptr().cast::<Cr3Run>().read_unaligned() });
            }
            if length < self.buffer.len() {
                break;
            }
        }
        Ok(())
    }
}
