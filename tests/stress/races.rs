//! Guests that bring an NMI about at the shim's worst moments.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use kvm_bindings::kvm_vcpu_events;
use vpmu_core::Mode;
use vpmu_selftest::guest::Op::{Branches, Leave, RequestReplay, Spin, Write};
use vpmu_selftest::guest::registers::*;
use vpmu_selftest::guest::{Field, TestVm, Vcpu};
use vpmu_selftest::scheduling::join;

use crate::PERIOD;

/// So long that only the overflows that a program sets up happen.
const NEVER: u64 = 1 << 30;

fn sampling_its_kernel(mode: Mode) -> Result<(TestVm, Vcpu)> {
    let (vm, mut vcpu) = TestVm::new(mode)?;
    vcpu.start_sampling(kernel_branches(), NEVER, AS_NMI)?;
    Ok((vm, vcpu))
}

/// Has another NMI strike between the shim's announcing a replay and its sending it.
pub fn overtake_replay(mode: Mode) -> Result<()> {
    let (_vm, mut vcpu) = sampling_its_kernel(mode)?;
    lab_probe::ask(lab_probe::OVERTAKE_NMI);
    let [answer] = vcpu.run(&[RequestReplay, Spin(1000)])?;
    println!("answer={answer} seen_by_guest={}", vcpu.mailbox.get(Field::Unexplained));
    Ok(())
}

/// With NMIs blocked, as in a handler, it has a PMI, unmasks LVTPC and exits. Then it unblocks them.
pub fn hold_back(mode: Mode) -> Result<()> {
    let (_vm, mut vcpu) = sampling_its_kernel(mode)?;
    let mut events: kvm_vcpu_events = vcpu.fd.get_vcpu_events()?;
    events.nmi.masked = 1;
    vcpu.fd.set_vcpu_events(&events)?;
    let [] = vcpu.run(&[Write(counter(0), WRAP - 1), Spin(1000), Write(LVTPC, AS_NMI), Leave])?;
    let while_blocked = vcpu.mailbox.get(Field::Samples);
    let [] = vcpu.run(&[Branches(1000)])?;
    println!("while_blocked={while_blocked} samples={}", vcpu.mailbox.get(Field::Samples));
    Ok(())
}

/// Its handler spins for many periods, and is preempted meanwhile. A second VM then changes to
/// emulation as well.
pub fn overflow_in_handler(mode: Mode) -> Result<()> {
    [mode, Mode::Emulated].into_iter().try_for_each(|next| overflow_before_change(mode, next))
}

fn overflow_before_change(mode: Mode, next: Mode) -> Result<()> {
    let (mut vm, mut vcpu) = TestVm::new(mode)?;
    let mailbox = vcpu.mailbox.clone();
    vcpu.start_sampling(kernel_branches(), PERIOD, AS_NMI)?;
    vcpu.detain_next_handler(Field::HoldInHandler)?;
    thread::scope(|scope| {
        let guest = scope.spawn(|| vcpu.sample(&[]));
        let held = mailbox.wait_for_hold();
        for _ in 0..3 {
            thread::sleep(Duration::from_millis(1));
        }
        println!("in_handler={}", mailbox.get(Field::Samples));
        let changed = vm.pmu.change_mode(&vm.fd, next);
        mailbox.set(Field::Released, 1);
        join(guest).and(held).and(Ok(changed?))
    })?;
    println!("samples={}", mailbox.get(Field::Samples));
    Ok(())
}

/// Changes its mode, or has its state read, as its handler is about to serve an overflow.
pub fn disturb_handler(mode: Mode) -> Result<()> {
    for (from, to) in [(mode, Mode::Emulated), (Mode::Emulated, mode), (mode, mode)] {
        let (mut vm, mut vcpu) = TestVm::new(mode)?;
        vm.pmu.change_mode(&vm.fd, from)?;
        vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
        vcpu.detain_next_handler(Field::StopBeforeServing)?;
        let program = [Branches(PERIOD * 3 / 2), Spin(10_000)];
        let [] = vcpu.run(&program)?;
        let before = vcpu.mailbox.get(Field::Samples);
        if from == to {
            vcpu.fd.get_vcpu_events()?;
        } else {
            vm.pmu.change_mode(&vm.fd, to)?;
        }
        // This goes on from the handler.
        let [] = vcpu.run(&program)?;
        let [samples, spare] = [Field::Samples, Field::Unexplained].map(|it| vcpu.mailbox.get(it));
        println!("{from} to {to}: before={before} samples={samples} spare={spare}");
    }
    Ok(())
}

/// Writes LVTPC just after each overflow, so that some PMIs mask it as the shim looks at it.
pub fn rearm_during_skid(mode: Mode) -> Result<()> {
    let (vm, mut vcpu) = sampling_its_kernel(mode)?;
    let round = [Write(counter(0), WRAP - 1), Write(LVTPC, AS_NMI), Spin(500)];
    let [] = vcpu.run(&round.repeat(1000))?;
    let direct = vm.pmu.statistics()?.pmis.direct;
    println!("samples={} direct={direct}", vcpu.mailbox.get(Field::Samples));
    Ok(())
}

/// Emulation raises a PMI late by as many events as came before the counter's last write. The VM
/// leaves it between the wrap and that PMI.
pub fn leave_emulation_late(mode: Mode) -> Result<()> {
    let (mut vm, mut vcpu) = TestVm::new(mode)?;
    vm.pmu.change_mode(&vm.fd, Mode::Emulated)?;
    vcpu.start_sampling(user_branches(), NEVER, AS_NMI)?;
    let [] = vcpu.run(&[Branches(1000), Write(counter(0), WRAP - 100), Branches(500)])?;
    let before = vcpu.mailbox.get(Field::Samples);
    vm.pmu.change_mode(&vm.fd, mode)?;
    let [] = vcpu.run(&[Branches(5000)])?;
    println!("before={before} samples={}", vcpu.mailbox.get(Field::Samples));
    Ok(())
}
