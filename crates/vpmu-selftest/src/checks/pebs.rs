//! A guest's PEBS records go to its own buffer, and tell only of the guest.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use perf_event::data::Record;
use perf_event::events::Hardware;
use perf_event::{Builder, SampleBranchFlag, SampleFlag, SampleSkid};
use vpmu_core::{EventFilter, Feature, Mode};

use super::host_work::{is_a_guests, require_sharing, take_branches};
use crate::guest::Op::{Branches, Leave, Read, Write};
use crate::guest::registers::*;
use crate::guest::{DebugStore, Field, TestVm, Vcpu};
use crate::report::{Findings, Skip};
use crate::scheduling::{pin_this_thread, usable_cpus};

const PERIOD: u64 = 10_000;
const NO_THRESHOLD: u64 = u64::MAX;

/// Quadwords of a record. The first group comes after the basic one.
const EVENTING_IP: usize = 1;
const FIRST_GROUP: usize = 4;

fn vm_with_pebs(mode: Mode) -> Result<(TestVm, Vcpu)> {
    pin_this_thread(usable_cpus()?[0])?;
    TestVm::with(mode, |plan| plan.with(Feature::Pebs))
}

/// The buffer's pages are new to EPT, and the vCPU is put between records.
pub fn records(mode: Mode, findings: &mut Findings) -> Result<()> {
    const RECORDS: u64 = 50;
    const RECORD_SIZE: u64 = 8 * (4 + 18);

    let (_vm, mut vcpu) = vm_with_pebs(mode)?;
    let store = DebugStore::new(&vcpu, PERIOD, RECORDS * RECORD_SIZE)?;
    vcpu.mailbox.set(Field::RearmWith, AS_NMI);
    let [] = vcpu.run(&[&store.start(REGISTER_GROUP)[..], &[Write(LVTPC, AS_NMI)]].concat())?;
    let rounds = [Branches(PERIOD), Leave].repeat(RECORDS.try_into()?);
    let [status] =
        vcpu.run(&[&rounds[..], &[Branches(PERIOD / 2), Read(GLOBAL_STATUS)]].concat())?;

    let records = store.records()?;
    let places = BTreeSet::from_iter(records.iter().map(|record| record[EVENTING_IP]));
    findings.exactly("records", records.len() as u64, RECORDS);
    findings.exactly(
        "not_the_guests",
        places.iter().filter(|&&ip| !is_a_guests(ip)).count() as u64,
        0,
    );
    // An interrupt counts as a branch, so a record may also be of the loop's other instruction.
    findings.at_most("places", places.len() as u64, 2);
    findings.exactly("pmis", vcpu.mailbox.get(Field::Unexplained), 1);
    findings.exactly("buffer_overflowed", (status & BUFFER_OVERFLOWED != 0).into(), 1);
    Ok(())
}

/// Host perf takes precise samples with branch stacks on the vCPU's own thread, before, between and
/// after the guest's. The guest's records copy the stack, in which the guest has recorded nothing.
pub fn host(mode: Mode, findings: &mut Findings) -> Result<()> {
    const ROUNDS: u64 = 10;

    pin_this_thread(usable_cpus()?[0])?;
    let (vm, mut vcpu) = TestVm::with(mode, |plan| plan.with(Feature::Pebs)?.with_lbr())?;
    require_sharing(&vm)?;
    let mut sampler = Builder::new(Hardware::BRANCH_INSTRUCTIONS)
        .sample_period(PERIOD)
        .precise_ip(SampleSkid::RequireZero)
        .sample(SampleFlag::IP | SampleFlag::BRANCH_STACK)
        .branch_sample_type(SampleBranchFlag::USER | SampleBranchFlag::ANY)
        .build()
        .context(Skip("this user may not take precise samples with perf"))?
        .sampled(1 << 17)?;

    let store = DebugStore::new(&vcpu, PERIOD, NO_THRESHOLD)?;
    sampler.enable()?;
    take_branches(PERIOD);
    let [] = vcpu.run(&store.start(ALL_BRANCH_RECORDS))?;
    for _ in 0..ROUNDS {
        let [] = vcpu.run(&[Branches(PERIOD + 100)])?;
        take_branches(PERIOD);
    }
    drop((vm, vcpu));
    take_branches(PERIOD);
    sampler.disable()?;

    let (mut samples, mut in_host) = (0, Vec::new());
    while let Some(record) = sampler.next_record() {
        if let Record::Sample(sample) = record.parse_record()? {
            let branches = sample.lbr().unwrap_or_default();
            samples += u64::from(!branches.is_empty());
            in_host.extend(branches.iter().map(|branch| branch.from()).chain(sample.ip()));
        }
    }
    let records = store.records()?;
    let stacks = records.iter().flat_map(|record| &record[FIRST_GROUP..]);
    findings.exactly("guest_records", records.len() as u64, ROUNDS);
    findings.exactly("seen_by_guest", stacks.filter(|&&word| word != 0).count() as u64, 0);
    findings.at_least("host_samples", samples, ROUNDS + 2);
    findings.exactly(
        "seen_by_host",
        in_host.into_iter().filter(|&ip| is_a_guests(ip)).count() as u64,
        0,
    );
    Ok(())
}

/// A denied event makes no record, and no other event's record tells what it would have.
pub fn filter(mode: Mode, findings: &mut Findings) -> Result<()> {
    for (name, denied, groups, expected) in [
        ("of_denied_event", "branches", 0, 0),
        ("with_memory", "branch-misses", MEMORY_GROUP, 5),
        ("with_denied_memory", "cache-misses", MEMORY_GROUP, 0),
        ("without_memory", "cache-misses", REGISTER_GROUP, 5),
    ] {
        let (vm, mut vcpu) = vm_with_pebs(mode)?;
        vm.pmu.set_filter(&vm.fd, &EventFilter::new(None, &[denied.parse()?])?)?;
        let store = DebugStore::new(&vcpu, PERIOD, NO_THRESHOLD)?;
        let [] = vcpu.run(&[&store.start(groups)[..], &[Branches(11 * PERIOD / 2)]].concat())?;
        findings.exactly(name, store.records()?.len() as u64, expected);
    }
    Ok(())
}
