//! An NMI of the host's reaches its handler within the bound, whatever the guest does with it.

use std::fs::{self, File};
use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use vpmu_core::Mode;

use super::sampling::PERIOD;
use crate::guest::Op::{self, Branches, Hold};
use crate::guest::registers::{AS_NMI, user_branches};
use crate::guest::{Field, TestVm};
use crate::report::{Findings, Skip};
use crate::scheduling::{join, pin_this_thread, usable_cpus};

/// For printing the backtraces, perhaps to a serial console, and far less than the ten seconds
/// for which Linux waits on a CPU that does not answer.
const PRINTING_MS: u64 = 2000;

/// An NMI that finds the CPU in the host, as at a timer's tick, never reaches the guest and shows
/// nothing of the replay. Each backtrace fills the kernel's log, so few are sent.
const MAX_BACKTRACES: usize = 3;

pub fn swallowed(mode: Mode, findings: &mut Findings) -> Result<()> {
    backtrace_during(Hold, mode, findings)
}

pub fn blocked(mode: Mode, findings: &mut Findings) -> Result<()> {
    backtrace_during(Branches(2 * PERIOD), mode, findings)
}

/// SysRq-l sends every other CPU an NMI, and returns when all have printed their backtraces. The
/// guest has a PMI armed, and spins: in its handler if `op` brings a PMI about, else outside it.
fn backtrace_during(op: Op, mode: Mode, findings: &mut Findings) -> Result<()> {
    let [guest_cpu, sender_cpu, ..] = usable_cpus()?[..] else { bail!(Skip("it needs two CPUs")) };
    let mut sysrq = File::options()
        .write(true)
        .open("/proc/sysrq-trigger")
        .context(Skip("it needs root, for SysRq"))?;
    let (vm, mut vcpu) = TestVm::new(mode)?;
    let bound_ms: u64 = match vm.host.shim {
        Some(_) => {
            let module = vm.host.cpu.vendor.kvm_module();
            fs::read_to_string(format!("/sys/module/{module}/parameters/vpmu_replay_ms"))?
                .trim()
                .parse()?
        }
        // Stock KVM traps every NMI.
        None => 0,
    };
    let mailbox = vcpu.mailbox.clone();
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    if !matches!(op, Hold) {
        vcpu.detain_next_handler(Field::HoldInHandler)?;
    }
    let guest_can_swallow = matches!((&op, mode), (Hold, Mode::Direct | Mode::Trusted));

    pin_this_thread(sender_cpu)?;
    let waited = thread::scope(|scope| {
        let guest = scope.spawn(|| pin_this_thread(guest_cpu).and_then(|()| vcpu.sample(&[op])));
        let is_enough = || !guest_can_swallow || mailbox.get(Field::Unexplained) > 0;
        let waited =
            mailbox.wait_for_hold().and_then(|()| longest_backtrace(&mut sysrq, is_enough));
        mailbox.set(Field::Released, 1);
        join(guest).and(waited)
    })?;

    findings.note("bound_ms", bound_ms);
    findings.at_most("waited_ms", waited.as_millis().try_into()?, bound_ms + PRINTING_MS);
    findings.note("seen_by_guest", mailbox.get(Field::Unexplained));
    Ok(())
}

/// Asks every CPU for a backtrace until that is enough, and returns the longest wait for one.
fn longest_backtrace(sysrq: &mut File, is_enough: impl Fn() -> bool) -> Result<Duration> {
    let mut longest = Duration::ZERO;
    for _ in 0..MAX_BACKTRACES {
        let sent = Instant::now();
        sysrq.write_all(b"l")?;
        longest = longest.max(sent.elapsed());
        if is_enough() {
            break;
        }
    }
    Ok(longest)
}
