//! A guest's last branch records hold its own branches, and nobody else's.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use perf_event::data::Record;
use perf_event::events::Hardware;
use perf_event::{Builder, SampleBranchFlag, SampleFlag};
use vpmu_core::{Mode, Plan};
use x86::cpuid::cpuid;

use super::host_work::{is_a_guests, require_sharing, take_branches};
use super::sampling::PERIOD;
use crate::guest::Op::{self, Branches, Cpuids, Leave, Read, Write};
use crate::guest::registers::*;
use crate::guest::{TestVm, Vcpu};
use crate::report::{Findings, Skip};
use crate::scheduling::{pin_this_thread, usable_cpus};

#[derive(Clone, Copy)]
enum Wanted {
    NearUserBranches,
    All,
    None,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stack {
    OfTheModel,
    Architectural,
    Amd,
}

fn stack() -> Stack {
    match cpuid!(7, 0).edx >> 19 & 1 {
        _ if !is_intel() => Stack::Amd,
        1 => Stack::Architectural,
        _ => Stack::OfTheModel,
    }
}

/// Chooses the branches. This starts an architectural stack, and [`record`] any other.
fn select(wanted: Wanted) -> Op {
    let (filter, control) = match wanted {
        Wanted::NearUserBranches => (0x101, 0x3f_0005),
        Wanted::All => (0, 0x7f_0007),
        Wanted::None => (0b11, 1),
    };
    match stack() {
        Stack::OfTheModel => Write(LBR_SELECT, filter),
        Stack::Architectural => Write(ARCH_LBR_CTL, control),
        Stack::Amd => Write(AMD_LBR_SELECT, filter),
    }
}

fn record(wanted: Wanted, debugctl: u64) -> Vec<Op> {
    let starts = if stack() == Stack::OfTheModel { RECORD_BRANCHES } else { 0 };
    let mut program = vec![select(wanted), Write(DEBUGCTL, debugctl | starts)];
    program.extend((stack() == Stack::Amd).then_some(Write(AMD_LBR_CTL, AMD_RECORD_BRANCHES)));
    program
}

fn vm_with_lbr(mode: Mode) -> Result<(TestVm, Vcpu)> {
    pin_this_thread(usable_cpus()?[0])?;
    TestVm::with(mode, Plan::with_lbr)
}

/// Runs a program, and returns the sources and targets that are in the stack after it.
fn addresses_after(vcpu: &mut Vcpu, program: &[Op]) -> Result<BTreeSet<u64>> {
    /// The bits above these are flags on AMD.
    const ADDRESS: u64 = (1 << 58) - 1;

    let (banks, length) = match stack() {
        Stack::OfTheModel => ([LBR_FROM, LBR_TO], LBR_ENTRIES),
        Stack::Architectural => ([ARCH_LBR_FROM, ARCH_LBR_TO], LBR_ENTRIES),
        Stack::Amd => ([AMD_LBR_STACK, AMD_LBR_STACK + AMD_LBR_ENTRIES], AMD_LBR_ENTRIES),
    };
    let entries = (0..length).flat_map(|entry| banks.map(|first| Read(first + entry)));
    let program: Vec<_> = program.iter().copied().chain(entries).collect();
    let addresses = vcpu.read_all(&program)?.into_iter().map(|value| value & ADDRESS);
    Ok(addresses.filter(|&address| address != 0).collect())
}

/// The first loop has one branch, and the second has two.
pub fn freeze(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (_vm, mut vcpu) = vm_with_lbr(mode)?;
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    let past_a_pmi =
        [record(Wanted::NearUserBranches, FREEZE_ON_PMI), vec![Branches(PERIOD + 1000)]].concat();
    let at_pmi = addresses_after(&mut vcpu, &past_a_pmi)?;
    let frozen = addresses_after(&mut vcpu, &[Cpuids(40)])?;
    // As Linux does, the guest writes back what it reads, and that may have a bit of the host's.
    let [debugctl] = vcpu.run(&[Read(DEBUGCTL)])?;
    let thaw = match stack() {
        Stack::OfTheModel => Write(DEBUGCTL, debugctl | RECORD_BRANCHES),
        Stack::Architectural => Write(STATUS_RESET, LBR_FROZEN),
        Stack::Amd => Write(AMD_STATUS_CLEAR, LBR_FROZEN),
    };
    let thawed = addresses_after(&mut vcpu, &[thaw, Cpuids(20), Leave])?;

    findings.exactly("addresses", at_pmi.len() as u64, 2);
    findings.exactly("new_when_frozen", frozen.difference(&at_pmi).count() as u64, 0);
    findings.exactly("new_when_thawed", thawed.difference(&at_pmi).count() as u64, 4);
    Ok(())
}

pub fn other_vm(mode: Mode, findings: &mut Findings) -> Result<()> {
    let ((_vm, mut owner), (_other_vm, mut snoop)) = (vm_with_lbr(mode)?, vm_with_lbr(mode)?);
    let own = addresses_after(
        &mut owner,
        &[record(Wanted::NearUserBranches, 0), vec![Branches(100)]].concat(),
    )?;
    findings.exactly("addresses", own.len() as u64, 2);

    let idle = addresses_after(&mut snoop, &[])?;
    let loaded = addresses_after(&mut snoop, &[record(Wanted::None, 0), vec![Leave]].concat())?;
    findings.exactly("seen", (idle.len() + loaded.len()) as u64, 0);

    addresses_after(&mut snoop, &[select(Wanted::All), Cpuids(40)])?;
    let afterwards = addresses_after(&mut owner, &[])?;
    findings.exactly("changed", afterwards.symmetric_difference(&own).count() as u64, 0);
    Ok(())
}

/// Host perf records branches on the vCPU's own thread, before, between and after the guest's.
pub fn host(mode: Mode, findings: &mut Findings) -> Result<()> {
    const ROUNDS: u64 = 10;

    let (vm, mut vcpu) = vm_with_lbr(mode)?;
    require_sharing(&vm)?;
    let mut sampler = Builder::new(Hardware::BRANCH_INSTRUCTIONS)
        .sample_period(PERIOD)
        // The parser fails on a record that ends in an empty stack, so a weight follows that.
        .sample(SampleFlag::BRANCH_STACK | SampleFlag::WEIGHT)
        .branch_sample_type(SampleBranchFlag::USER | SampleBranchFlag::ANY_CALL)
        .build()
        .context(Skip("this user may not record branches with perf"))?
        .sampled(1 << 16)?;

    // Its loop adds few records, and in between it adds none, so a stray one would stay.
    let round = [select(Wanted::All), Cpuids(1), select(Wanted::None), Leave];
    let [] = vcpu.run(&record(Wanted::None, 0))?;
    sampler.enable()?;
    let mut in_guest = BTreeSet::new();
    for _ in 0..ROUNDS {
        in_guest.extend(addresses_after(&mut vcpu, &round)?);
        take_branches(PERIOD);
    }
    sampler.disable()?;

    let mut in_host = Vec::new();
    while let Some(record) = sampler.next_record() {
        if let Record::Sample(sample) = record.parse_record()? {
            in_host.extend(sample.lbr().into_iter().flatten().map(|branch| branch.from()));
        }
    }
    let in_host_of_guest = in_host.iter().filter(|&&address| address != 0 && is_a_guests(address));
    findings.at_least("guest_addresses", in_guest.len() as u64, 3);
    findings.exactly(
        "seen_by_guest",
        in_guest.iter().filter(|&&address| !is_a_guests(address)).count() as u64,
        0,
    );
    findings.at_least("host_records", in_host.len() as u64, ROUNDS);
    findings.exactly("seen_by_host", in_host_of_guest.count() as u64, 0);
    Ok(())
}
