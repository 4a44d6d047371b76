//! Intel's machine, where a PMI masks LVTPC.
//!
//! The model has two VMs and the host, with a PMU, a local APIC and an NMI latch as the SDM gives
//! them, and the steps of the shim around its two decisions, which are the crate's real functions.
//! It takes for granted what the shim does: that a skidding PMI arrives within the wait of a put
//! that sees its overflow, or else of the next VM's load, and that an NMI which trails the mask of
//! LVTPC arrives within a put, a VM entry, or the shim's wait for it.

use nmi_router::{EntryFact, NmiFact, route, veto_direct};
use stateright::{Checker, HasDiscoveries, Model, Property};

use crate::{MAX_HOST_NMIS, MAX_OVERFLOWS, PAIRS_OF_MODES, VMS, facts, search};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Vm {
    /// The mask of its virtual LVTPC.
    masked: bool,
    /// The shim has seen a PMI since the guest last wrote LVTPC.
    pmi_in_service: bool,
    /// KVM_REQ_PMI.
    pmi_requested: bool,
    nmi_pending: bool,
    /// From taking an NMI to IRET. The VMCS keeps it across exits.
    in_handler: bool,
    /// It has taken an NMI, and not yet written LVTPC.
    must_rearm: bool,
    /// A PMI of its own has passed the local APIC, and its handler has not run since.
    owed_pmi: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Place {
    #[default]
    Host,
    Guest {
        direct: bool,
    },
    /// Between a VM exit and the shim's first instruction after it.
    Exited {
        direct: bool,
        to_write_lvtpc: bool,
    },
    /// In the host, with the guest's write to LVTPC still to be carried out.
    WritingLvtpc,
}

/// How far the shim is with a replay. It has interrupts off, but NMIs come between these steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Replay {
    Announced,
    Sent,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Cpu {
    vms: [Vm; 2],
    place: Place,
    /// Whose registers the PMU holds.
    loaded: Option<usize>,

    lvtpc_masked: bool,
    /// Whose PMI is between its counter and the local APIC.
    skidding: Option<usize>,
    /// The guest has cleared that PMI's overflow bit, and so is not owed it.
    acknowledged: bool,
    /// Whose PMI has masked LVTPC, while its NMI has yet to be latched.
    trailing: Option<usize>,
    nmi_latched: bool,
    /// The latched NMI includes a replay.
    latched_replay: bool,
    /// Whose PMI the latched NMI includes.
    latched_pmi: Option<usize>,
    nmis_blocked: bool,

    armed: bool,
    departed: Option<usize>,
    replay_due: bool,
    replay: Option<Replay>,
    replaying: bool,
    unblocking: bool,
    /// Two handlers have claimed one NMI, so Linux excuses the one that is right behind it.
    swallows_next: bool,
    /// A sender has left word for the host's handlers.
    host_context: bool,

    overflows: u8,
    host_nmis: u8,
    misdelivered: bool,
    dropped_pmi: bool,
    unknown_nmi: bool,
    saw_reinjection: bool,
    saw_swallowed_nmi: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Enter(usize),
    Overflow,
    Acknowledge,
    SkidEnds,
    NmiFollowsMask,
    HostNmi,
    TakeNmi,
    Exit,
    ExitToWriteLvtpc,
    Iret,
    RearmInPlace,
    ShimAfterExit,
    CompleteLvtpcWrite,
    Preempt,
    AnnounceReplay,
    SendReplay,
    FinishReplay,
}

/// Something that the shim does, which the model can leave out to show that it would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Safeguard {
    UnblockAfterExit,
    Reinject,
    WaitForSkid,
    ClaimLatePmi,
    WaitForLatePmi,
    RestoreLvtpc,
    Replay,
    WaitForTrailingNmi,
    ClaimThroughoutReplay,
    ClaimHeldBack,
    RequeueHeldBack,
}

struct Machine {
    direct: [bool; 2],
    without: Option<Safeguard>,
}

impl Cpu {
    fn vm(&mut self) -> &mut Vm {
        &mut self.vms[self.loaded.expect("a VM is loaded")]
    }

    fn nmi_is_imminent(&self) -> bool {
        self.nmi_latched && !self.nmis_blocked
    }

    fn guest_takes_nmi(&mut self) {
        let vm = self.vm();
        (vm.in_handler, vm.must_rearm, vm.owed_pmi) = (true, true, false);
    }

    fn notice_direct_pmi(&mut self) {
        if self.armed && self.lvtpc_masked {
            self.armed = false;
            self.vm().pmi_in_service = true;
        }
    }

    /// Nothing is on its way, and no VM has anything left to do.
    fn is_at_rest(&self) -> bool {
        let idle = |vm: &Vm| !(vm.pmi_requested || vm.nmi_pending || vm.must_rearm);
        self.skidding.or(self.trailing).is_none() && !self.nmi_latched && self.vms.iter().all(idle)
    }
}

impl Machine {
    fn has(&self, safeguard: Safeguard) -> bool {
        self.without != Some(safeguard)
    }

    fn enter(&self, cpu: &mut Cpu, id: usize) {
        if cpu.loaded.replace(id).is_none() {
            (cpu.lvtpc_masked, cpu.departed) = (true, None);
        }
        let vm = cpu.vm();
        if std::mem::take(&mut vm.pmi_requested) && !vm.masked {
            (vm.masked, vm.nmi_pending) = (true, true);
        }
        let Vm { masked, pmi_in_service, nmi_pending, in_handler, .. } = *vm;
        if cpu.armed && masked {
            cpu.notice_direct_pmi();
            (cpu.armed, cpu.lvtpc_masked) = (false, true);
        } else if !cpu.armed && !masked && !pmi_in_service {
            (cpu.armed, cpu.lvtpc_masked) = (true, false);
        }

        let seen = [
            (EntryFact::PmiArmed, cpu.armed),
            (EntryFact::LvtpcInNmiMode, true),
            (EntryFact::NmiPending, nmi_pending),
        ];
        let direct = self.direct[id] && veto_direct(facts(&seen)).is_none();
        cpu.replay_due |= direct && self.has(Safeguard::Replay);
        cpu.nmis_blocked = direct && in_handler;
        cpu.place = Place::Guest { direct };
        if nmi_pending && !in_handler {
            cpu.vm().nmi_pending = false;
            cpu.guest_takes_nmi();
        }
    }

    fn take_nmi(&self, cpu: &mut Cpu) {
        cpu.nmi_latched = false;
        let pmi_of = cpu.latched_pmi.take();
        let is_the_shims = std::mem::take(&mut cpu.latched_replay) || pmi_of.is_some();
        if cpu.place == (Place::Guest { direct: true }) {
            cpu.misdelivered |= pmi_of.is_some() && pmi_of != cpu.loaded;
            cpu.saw_swallowed_nmi |= cpu.host_context;
            cpu.nmis_blocked = true;
            return cpu.guest_takes_nmi();
        }

        let seen = [
            (NmiFact::GuestArmedLvtpc, cpu.armed),
            (NmiFact::LvtpcMasked, cpu.lvtpc_masked),
            (NmiFact::ReplaySent, cpu.replaying),
            (NmiFact::HeldBackByGuest, cpu.unblocking),
            (NmiFact::OverflowPending, cpu.loaded.is_some_and(|id| cpu.vms[id].owed_pmi)),
            (NmiFact::GuestJustLeft, cpu.departed.is_some() && self.has(Safeguard::ClaimLatePmi)),
        ];
        let route = route(facts(&seen));
        cpu.replaying &= self.has(Safeguard::ClaimThroughoutReplay);
        if route.inject_nmi && self.has(Safeguard::RequeueHeldBack) {
            cpu.vm().nmi_pending = true;
        }
        if route.restore_lvtpc {
            (cpu.lvtpc_masked, cpu.departed) = (false, None);
        }
        let by_exit = matches!(cpu.place, Place::Guest { .. });
        if route.inject_pmi && (by_exit || self.has(Safeguard::Reinject)) {
            cpu.misdelivered |= pmi_of.is_some() && pmi_of != cpu.loaded;
            cpu.saw_reinjection |= !by_exit && pmi_of.is_some();
            cpu.armed = false;
            (cpu.vm().pmi_in_service, cpu.vm().pmi_requested) = (true, true);
        }
        // A host NMI may find its context served already, by a replay. That is so on bare metal too.
        cpu.unknown_nmi |= is_the_shims && !route.claim && !cpu.host_context && !cpu.swallows_next;

        // The handlers take so long that a trailing NMI comes right behind this one.
        if let Some(id) = cpu.trailing.take() {
            (cpu.nmi_latched, cpu.latched_pmi) = (true, Some(id));
        }
        cpu.swallows_next = cpu.nmi_latched && route.claim && cpu.host_context;
        cpu.unblocking &= cpu.nmi_latched;
        cpu.host_context = false;
        if by_exit {
            cpu.place = Place::Host;
        }
    }
}

impl Model for Machine {
    type State = Cpu;
    type Action = Event;

    fn init_states(&self) -> Vec<Cpu> {
        vec![Cpu::default()]
    }

    fn actions(&self, cpu: &Cpu, events: &mut Vec<Event>) {
        let mut allow = |event, possible: bool| events.extend(possible.then_some(event));
        allow(Event::SkidEnds, cpu.skidding.is_some());
        allow(Event::HostNmi, cpu.host_nmis < MAX_HOST_NMIS);
        allow(Event::NmiFollowsMask, cpu.trailing.is_some());
        // An NMI comes before the next instruction.
        if cpu.nmi_is_imminent() {
            return allow(Event::TakeNmi, true);
        }
        let has_waited = cpu.trailing.is_none() || !self.has(Safeguard::WaitForTrailingNmi);
        match cpu.place {
            Place::Host if cpu.replay == Some(Replay::Announced) => allow(Event::SendReplay, true),
            Place::Host if cpu.replay == Some(Replay::Sent) => allow(Event::FinishReplay, true),
            Place::Host => {
                for id in VMS {
                    let waits = cpu.departed.is_some_and(|departed| departed != id)
                        && cpu.skidding.is_some()
                        && self.has(Safeguard::WaitForLatePmi);
                    let has_pmu = cpu.loaded.is_none_or(|loaded| loaded == id);
                    allow(Event::Enter(id), has_pmu && !waits && cpu.trailing.is_none());
                }
                allow(
                    Event::Preempt,
                    cpu.loaded.is_some()
                        && has_waited
                        && (cpu.skidding.is_none()
                            || cpu.acknowledged
                            || !self.has(Safeguard::WaitForSkid)),
                );
                allow(Event::AnnounceReplay, cpu.replay_due && has_waited);
            }
            // No exit or IRET is so quick that an NMI could trail the mask across an entry and it.
            Place::Guest { .. } if cpu.trailing.is_some() && !cpu.lvtpc_masked => {}
            Place::Guest { .. } => {
                let vm = cpu.vms[cpu.loaded.expect("a running VM is loaded")];
                // A counter is wound back by the handler, so it cannot overflow again before that.
                let wound_back = !vm.owed_pmi && !vm.must_rearm && cpu.skidding.is_none();
                allow(
                    Event::Overflow,
                    wound_back && !cpu.lvtpc_masked && cpu.overflows < MAX_OVERFLOWS,
                );
                allow(Event::Acknowledge, cpu.skidding == cpu.loaded);
                allow(Event::Exit, true);
                allow(Event::ExitToWriteLvtpc, vm.must_rearm);
                allow(Event::Iret, vm.in_handler && !vm.must_rearm);
            }
            Place::Exited { direct, to_write_lvtpc } => {
                allow(Event::ShimAfterExit, true);
                let may_go_back = direct && to_write_lvtpc && cpu.nmis_blocked;
                allow(Event::RearmInPlace, may_go_back);
            }
            Place::WritingLvtpc => allow(Event::CompleteLvtpcWrite, has_waited),
        }
    }

    fn next_state(&self, cpu: &Cpu, event: Event) -> Option<Cpu> {
        let mut cpu = cpu.clone();
        match event {
            Event::Enter(id) => self.enter(&mut cpu, id),
            Event::Overflow => (cpu.skidding, cpu.overflows) = (cpu.loaded, cpu.overflows + 1),
            Event::Acknowledge => cpu.acknowledged = true,
            Event::SkidEnds => {
                let id = cpu.skidding.take()?;
                let owed = !std::mem::take(&mut cpu.acknowledged);
                if cpu.lvtpc_masked {
                    cpu.dropped_pmi |= owed;
                } else {
                    (cpu.lvtpc_masked, cpu.trailing) = (true, Some(id));
                    cpu.vms[id].owed_pmi |= owed;
                }
            }
            Event::NmiFollowsMask => {
                (cpu.nmi_latched, cpu.latched_pmi) = (true, cpu.trailing.take())
            }
            Event::HostNmi => {
                (cpu.host_context, cpu.nmi_latched, cpu.host_nmis) = (true, true, cpu.host_nmis + 1)
            }
            Event::TakeNmi => self.take_nmi(&mut cpu),
            Event::Exit | Event::ExitToWriteLvtpc => {
                cpu.place = Place::Exited {
                    direct: cpu.place == Place::Guest { direct: true },
                    to_write_lvtpc: event == Event::ExitToWriteLvtpc,
                };
            }
            Event::RearmInPlace => {
                let vm = cpu.vm();
                (vm.masked, vm.pmi_in_service, vm.must_rearm) = (false, false, false);
                (cpu.armed, cpu.lvtpc_masked) = (true, false);
                cpu.place = Place::Guest { direct: true };
            }
            Event::Iret => (cpu.vm().in_handler, cpu.nmis_blocked) = (false, false),
            Event::ShimAfterExit => {
                cpu.unblocking =
                    cpu.nmis_blocked && cpu.nmi_latched && self.has(Safeguard::ClaimHeldBack);
                cpu.nmis_blocked &= !self.has(Safeguard::UnblockAfterExit);
                let writes = matches!(cpu.place, Place::Exited { to_write_lvtpc: true, .. });
                cpu.place = if writes { Place::WritingLvtpc } else { Place::Host };
            }
            Event::CompleteLvtpcWrite => {
                cpu.notice_direct_pmi();
                let vm = cpu.vm();
                (vm.masked, vm.pmi_in_service, vm.must_rearm) = (false, false, false);
                cpu.place = Place::Host;
            }
            Event::Preempt => {
                cpu.notice_direct_pmi();
                cpu.departed = cpu.loaded.take().filter(|_| cpu.armed);
                cpu.armed = false;
                cpu.lvtpc_masked = !self.has(Safeguard::RestoreLvtpc);
            }
            Event::AnnounceReplay => {
                cpu.notice_direct_pmi();
                (cpu.replay, cpu.replaying) = (Some(Replay::Announced), true);
            }
            Event::SendReplay => {
                (cpu.replay, cpu.replay_due) = (Some(Replay::Sent), false);
                (cpu.nmi_latched, cpu.latched_replay) = (true, true);
            }
            Event::FinishReplay => (cpu.replay, cpu.replaying) = (None, false),
        }
        Some(cpu)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("no PMI is lost", |_, cpu: &Cpu| {
                let on_its_way = |id: usize| {
                    [cpu.trailing, cpu.latched_pmi].contains(&Some(id))
                        || cpu.vms[id].pmi_requested
                        || cpu.vms[id].nmi_pending
                };
                !cpu.dropped_pmi
                    && VMS.into_iter().all(|id| !cpu.vms[id].owed_pmi || on_its_way(id))
            }),
            Property::always("no PMI reaches another VM", |_, cpu: &Cpu| !cpu.misdelivered),
            Property::always("no PMI or replay is an unknown NMI", |_, cpu: &Cpu| !cpu.unknown_nmi),
            Property::always("no host NMI with context is lost", |_, cpu: &Cpu| {
                !cpu.host_context || cpu.nmi_latched || cpu.replay_due
            }),
            Property::always("host code never has NMIs blocked", |_, cpu: &Cpu| {
                cpu.place != Place::Host || !cpu.nmis_blocked
            }),
            Property::always("nothing stays masked", |_, cpu: &Cpu| {
                let owner_runs = cpu.loaded.is_none() || matches!(cpu.place, Place::Guest { .. });
                !(cpu.lvtpc_masked && owner_runs && cpu.is_at_rest())
            }),
            Property::sometimes("a PMI skids into the host", |_, cpu: &Cpu| cpu.saw_reinjection),
            Property::sometimes(
                "a guest swallows a host NMI, if any can",
                |machine: &Self, cpu: &Cpu| {
                    cpu.saw_swallowed_nmi || !machine.direct.contains(&true)
                },
            ),
        ]
    }
}

#[test]
fn every_interleaving_keeps_the_properties_in_every_pair_of_modes() {
    for direct in PAIRS_OF_MODES {
        let checker = search(Machine { direct, without: None }, HasDiscoveries::AnyFailures);
        checker.assert_properties();
        println!("{direct:?}: {} states", checker.unique_state_count());
    }
}

#[test]
fn leaving_out_any_safeguard_breaks_the_property_that_it_is_for() {
    for (safeguard, property) in [
        (Safeguard::UnblockAfterExit, "host code never has NMIs blocked"),
        (Safeguard::Reinject, "no PMI is lost"),
        (Safeguard::WaitForSkid, "no PMI is lost"),
        (Safeguard::ClaimLatePmi, "no PMI or replay is an unknown NMI"),
        (Safeguard::WaitForLatePmi, "no PMI reaches another VM"),
        (Safeguard::RestoreLvtpc, "nothing stays masked"),
        (Safeguard::WaitForTrailingNmi, "no PMI or replay is an unknown NMI"),
        (Safeguard::ClaimThroughoutReplay, "no PMI or replay is an unknown NMI"),
        (Safeguard::ClaimHeldBack, "no PMI or replay is an unknown NMI"),
        (Safeguard::RequeueHeldBack, "no PMI is lost"),
        (Safeguard::Replay, "no host NMI with context is lost"),
    ] {
        let machine = Machine { direct: [true, true], without: Some(safeguard) };
        let checker = search(machine, HasDiscoveries::AllOf([property].into()));
        assert!(checker.discovery(property).is_some(), "{safeguard:?}");
    }
}
