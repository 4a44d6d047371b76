//! Samples a vCPU's thread by a timer, which needs neither perf nor any privilege.
//!
//! The timer's signal notes where the host was. The next block then reads the guest's registers, as
//! QEMU shows them only to a callback.

use core::ffi::{c_int, c_uint};
use core::mem::{offset_of, replace};
use core::sync::atomic::Ordering::Relaxed;

use crate::os;
use crate::protocol::{Message, Request, Sample};
use crate::qemu::*;
use crate::stack::{self, MAX_FRAMES};
use crate::timer::{self, CLOCK_MONOTONIC_RAW, CLOCK_THREAD_CPUTIME_ID};
use crate::vcpu::{Jump, Plugin, Register, Vcpu, Words};

const SIGPROF: u8 = 27;

/// # Safety
///
/// QEMU must be translating this block.
pub unsafe fn instrument(block: Handle) {
    let pending = Plugin::get().entry(offset_of!(Words, host_rip));
    // SAFETY: the caller vouches for the block.
    unsafe {
        qemu_plugin_register_vcpu_tb_exec_cond_cb(
            block,
            on_sample,
            READS_AND_WRITES_REGISTERS,
            IF_NOT_EQUAL,
            pending,
            0,
            0,
        )
    }
}

pub fn start_timer(vcpu: &Vcpu) {
    if let microseconds @ 1.. = u64::from(Plugin::get().settings.sample_microseconds) {
        timer::start(SIGPROF, on_signal, vcpu.index, microseconds * 1000)
            .unwrap_or_else(|| os::die("the host gives no timer to sample by"));
    }
}

extern "C" fn on_signal(_: c_int, info: &timer::SignalInfo, context: &timer::Context) {
    if let Some(index) =
        info.value().filter(|_| Plugin::get().has_all_vcpus() && !context.was_asleep())
    {
        let words = Plugin::get().words(index);
        words.was_in_kernel.store(context.was_in_system_call(), Relaxed);
        words.host_rip.store(context.rip, Relaxed);
    }
}

fn send_sample(vcpu: &mut Vcpu) -> Jump {
    /// Linux's selector for 32-bit programs, whose frames have another layout.
    const USER32_CS: u64 = 0x23;
    let words = vcpu.words();
    let (host_rip, in_kernel) =
        (words.host_rip.swap(0, Relaxed), words.was_in_kernel.load(Relaxed));
    let [time, cpu_time] = [CLOCK_MONOTONIC_RAW, CLOCK_THREAD_CPUTIME_ID].map(timer::read_clock);
    let nanoseconds = cpu_time - replace(&mut vcpu.state.sampled_time, cpu_time);
    let [rip, rsp, rbp, cr3, cs] =
        [Register::Rip, Register::Rsp, Register::Rbp, Register::Cr3, Register::Cs]
            .map(|register| vcpu.read(register));
    let [kernel, user] = stack::walk([rip, rsp, rbp], cs & 3 == 3, |address| {
        vcpu.peek(address).filter(|_| cs != USER32_CS)
    });

    let sample =
        Sample { time, nanoseconds, in_kernel, host_rip, cr3, frames: [kernel.len(), user.len()] };
    let mut bytes = [0; size_of::<Message>() + 2 * size_of::<[u64; MAX_FRAMES]>()];
    let frames = kernel.iter().chain(user.iter()).flat_map(|address| address.to_le_bytes());
    let all = Request::Sample(sample).encode().into_iter().chain(frames);
    let length = bytes.iter_mut().zip(all).map(|(slot, byte)| *slot = byte).count();
    vcpu.send(&bytes[..length]);
    None
}

extern "C" fn on_sample(index: c_uint, _: u64) {
    // SAFETY: this is the vCPU's callback.
    unsafe { Vcpu::enter(index, send_sample) }
}
