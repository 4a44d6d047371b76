//! Samples a vCPU's thread by a timer, which needs neither perf nor any privilege.
//!
//! The timer's signal notes where the host was. The next block then reads the guest's registers, as
//! QEMU shows them only to a callback.

use core::ffi::{c_int, c_uint};
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;

use crate::protocol::{Request, Sample};
use crate::qemu::*;
use crate::vcpu::{Plugin, Register, Vcpu, Words};
use crate::{os, timer};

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

extern "C" fn on_sample(index: c_uint, _: u64) {
    let send = |vcpu: &mut Vcpu| {
        let (host_rip, in_kernel) =
            (vcpu.words().host_rip.swap(0, Relaxed), vcpu.words().was_in_kernel.load(Relaxed));
        let now = timer::cpu_time();
        let nanoseconds = now - core::mem::replace(&mut vcpu.state.sampled_time, now);
        let [rip, rsp, rbp, cr3, cs] =
            [Register::Rip, Register::Rsp, Register::Rbp, Register::Cr3, Register::Cs]
                .map(|register| vcpu.read(register));
        vcpu.ask(Request::Sample(Sample {
            nanoseconds,
            in_kernel,
            host_rip,
            rip,
            rsp,
            rbp,
            cr3,
            cs,
        }));
        None
    };
    // SAFETY: this is the vCPU's callback.
    unsafe { Vcpu::enter(index, send) }
}
