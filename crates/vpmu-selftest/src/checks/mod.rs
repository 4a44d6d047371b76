//! The checks, by name.

mod counting;
mod domain;
mod host_nmi;
mod host_work;
mod isolation;
mod lbr;
mod offcore;
mod pebs;
mod sampling;
mod topdown;

use anyhow::Result;
use vpmu_core::Mode;

use crate::report::Findings;

type Check = fn(Mode, &mut Findings) -> Result<()>;

pub const ALL: &[(&str, Check)] = &[
    ("counting/all_counters", counting::all_counters),
    ("counting/emulated_instructions", counting::emulated_instructions),
    ("counting/boundaries", counting::boundaries),
    ("counting/reserved_bits", counting::reserved_bits),
    ("counting/filter", counting::filter),
    ("sampling/nmi", sampling::nmi),
    ("sampling/fixed_vector", sampling::fixed_vector),
    ("sampling/skid_past_exits", sampling::skid_past_exits),
    ("sampling/skid_past_puts", sampling::skid_past_puts),
    ("sampling/emulated_overflows", sampling::emulated_overflows),
    ("sampling/two_vcpus", sampling::two_vcpus),
    ("sampling/migration", sampling::migration),
    ("sampling/mode_changes", sampling::mode_changes),
    ("isolation/registers", isolation::registers),
    ("isolation/two_vms", isolation::two_vms),
    ("isolation/emulated_neighbour", isolation::emulated_neighbour),
    ("isolation/host_process", isolation::host_process),
    ("isolation/host_event_is_blind", isolation::host_event_is_blind),
    ("isolation/nmi_blocking", isolation::nmi_blocking),
    ("lbr/freeze", lbr::freeze),
    ("lbr/other_vm", lbr::other_vm),
    ("lbr/host", lbr::host),
    ("pebs/records", pebs::records),
    ("pebs/host", pebs::host),
    ("pebs/filter", pebs::filter),
    ("topdown/shares", topdown::shares),
    ("topdown/other_vm", topdown::other_vm),
    ("offcore/other_vm", offcore::other_vm),
    ("domain/own_thread_only", domain::own_thread_only),
    ("domain/pmis", domain::pmis),
    ("domain/handover", domain::handover),
    ("host_nmi/swallowed", host_nmi::swallowed),
    ("host_nmi/blocked", host_nmi::blocked),
];
