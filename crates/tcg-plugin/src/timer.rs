//! Clocks, and a timer that signals a thread. The structures are those of Linux on x86-64.

use core::ffi::c_int;
use core::ptr;

use crate::os::{syscall, thread_id};

const RT_SIGPROCMASK: usize = 14;
const TIMER_CREATE: usize = 222;
const TIMER_SETTIME: usize = 223;
const CLOCK_GETTIME: usize = 228;

const SIG_UNBLOCK: usize = 1;
const SA_SIGINFO: c_int = 4;
const SA_RESTART: c_int = 1 << 28;
const SIGEV_THREAD_ID: u32 = 4;
const SI_TIMER: c_int = -2;
const NANOSECONDS: u64 = 1_000_000_000;

const CLOCK_MONOTONIC: usize = 1;
pub const CLOCK_THREAD_CPUTIME_ID: usize = 3;
pub const CLOCK_MONOTONIC_RAW: usize = 4;

/// The start of `siginfo_t`.
#[repr(C)]
pub struct SignalInfo {
    signal_and_errno: [c_int; 2],
    code: c_int,
    timer: [c_int; 3],
    value: u32,
}

impl SignalInfo {
    /// The value that the timer was given, if a timer sent the signal.
    pub fn value(&self) -> Option<u32> {
        (self.code == SI_TIMER).then_some(self.value)
    }
}

/// The start of `ucontext_t`.
#[repr(C)]
pub struct Context {
    earlier_fields: [u64; 18],
    rax: u64,
    rcx: u64,
    rsp: u64,
    pub rip: u64,
}

impl Context {
    /// `SYSCALL` leaves the address after it in RCX.
    pub fn was_in_system_call(&self) -> bool {
        self.rcx == self.rip
    }

    /// The signal has interrupted a system call, which will start again or has failed with EINTR.
    pub fn was_asleep(&self) -> bool {
        const SYSCALL_LENGTH: u64 = 2;
        const EINTR: i64 = 4;
        self.rcx == self.rip.wrapping_add(SYSCALL_LENGTH)
            || self.was_in_system_call() && self.rax.cast_signed() == -EINTR
    }
}

pub type Handler = extern "C" fn(c_int, &SignalInfo, &Context);

/// This is the same in glibc and musl.
#[repr(C)]
struct Action {
    handler: Handler,
    mask: [u64; 16],
    flags: c_int,
    restorer: usize,
}

unsafe extern "C" {
    fn sigaction(signal: c_int, action: &Action, old: *mut Action) -> c_int;
}

/// In nanoseconds.
pub fn read_clock(clock: usize) -> u64 {
    let mut time = [0_u64; 2];
    // SAFETY: the array is laid out as `struct timespec`.
    unsafe { syscall(CLOCK_GETTIME, [clock, time.as_mut_ptr().expose_provenance(), 0, 0]) };
    time[0] * NANOSECONDS + time[1]
}

/// Sends the calling thread a signal with this value at each interval.
pub fn start(signal: u8, handler: Handler, value: u32, nanoseconds: u64) -> Option<()> {
    let action = Action { handler, mask: [0; 16], flags: SA_SIGINFO | SA_RESTART, restorer: 0 };
    let (mut event, mut timer) = ([0; 16], 0_u32);
    event[..5].copy_from_slice(&[value, 0, signal.into(), SIGEV_THREAD_ID, thread_id()]);
    let (mask, times) =
        (1_u64 << (signal - 1), [[nanoseconds / NANOSECONDS, nanoseconds % NANOSECONDS]; 2]);
    // SAFETY: `event` is laid out as `struct sigevent` and `times` as `struct itimerspec`.
    unsafe {
        let started = sigaction(signal.into(), &action, ptr::null_mut()) == 0
            && syscall(
                RT_SIGPROCMASK,
                [SIG_UNBLOCK, (&raw const mask).expose_provenance(), 0, size_of::<u64>()],
            ) == 0
            && syscall(
                TIMER_CREATE,
                [
                    CLOCK_MONOTONIC,
                    event.as_ptr().expose_provenance(),
                    (&raw mut timer).expose_provenance(),
                    0,
                ],
            ) == 0
            && syscall(TIMER_SETTIME, [timer as usize, 0, times.as_ptr().expose_provenance(), 0])
                == 0;
        started.then_some(())
    }
}
