//! AMD's machine: a PMI leaves LVTPC unmasked, GIF holds NMIs from an exit to STGI, and no entry
//! can block them.
//!
//! It takes for granted that a skidding PMI arrives within the shim's wait for an overflow that it
//! sees, or else within the next VM's load, and that the shim's own NMI arrives within its wait.

use nmi_router::{EntryFact, SvmFact, route_on_svm, veto_direct};
use stateright::{Checker, HasDiscoveries, Model, Property};

use crate::{MAX_HOST_NMIS, MAX_OVERFLOWS, PAIRS_OF_MODES, VMS, facts, search};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Vm {
    /// Its status bit, or before Zen 4 the top bit of its counter.
    overflowed: bool,
    /// KVM_REQ_PMI.
    pmi_requested: bool,
    pmi_deferred: bool,
    nmi_pending: bool,
    /// KVM knows that it is in its handler, and waits for the IRET.
    blocked_by_kvm: bool,
    in_handler: bool,
    /// It has taken an NMI, and not yet looked for an overflow.
    must_serve: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Place {
    #[default]
    Host,
    Guest {
        direct: bool,
    },
    /// From an exit to STGI.
    BehindGif,
    /// From there to the next entry or the slow path, with interrupts off.
    FastPath,
}

/// How far the shim is with an NMI of its own: a probe in the fast path, or else a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Own {
    Announced,
    Sent,
}

/// What the latched NMI stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Nmi {
    pmi_of: Option<usize>,
    own: bool,
    hosts: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Cpu {
    vms: [Vm; 2],
    place: Place,
    /// Whose registers the PMU holds. LVTPC is armed for that VM, and else for the host.
    loaded: Option<usize>,
    /// Whose PMI is between its counter and the local APIC.
    skidding: Option<usize>,
    latched: Option<Nmi>,
    nmis_blocked: bool,

    /// An entry has been direct since the last slow path.
    may_block: bool,
    departed: Option<usize>,
    replay_due: bool,
    own: Option<Own>,
    overflow_is_old: bool,
    unblocking: bool,
    /// A sender has left word for the host's handlers.
    host_context: bool,

    overflows: u8,
    host_nmis: u8,
    misdelivered: bool,
    unknown_nmi: bool,
    spare_pmi: bool,
    nested_handler: bool,
    saw_deferral: bool,
    saw_swallowed_nmi: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Enter(usize),
    Overflow,
    Acknowledge,
    SkidEnds,
    HostNmi,
    TakeNmi,
    Serve,
    Iret,
    Exit,
    Stgi,
    TakeSlowPath,
    Preempt,
    AnnounceOwnNmi,
    SendOwnNmi,
    FinishOwnNmi,
}

/// Something that the shim does, which the model can leave out to show that it would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Safeguard {
    Unblock,
    HandBlockingToKvm,
    DeferHeldBack,
    WaitForSkid,
    Excuse,
    WaitForLatePmi,
    IgnoreOldOverflow,
    Replay,
}

struct Machine {
    direct: [bool; 2],
    without: Option<Safeguard>,
}

impl Cpu {
    fn vm(&mut self) -> &mut Vm {
        &mut self.vms[self.loaded.expect("a VM is loaded")]
    }

    fn guest_takes_nmi(&mut self) {
        self.nested_handler |= self.vm().in_handler;
        (self.vm().in_handler, self.vm().must_serve) = (true, true);
    }

    /// The shim would wait for this PMI, as it sees the overflow.
    fn overflow_is_skidding(&self) -> bool {
        self.skidding == self.loaded && self.skidding.is_some_and(|id| self.vms[id].overflowed)
    }
}

impl Machine {
    fn has(&self, safeguard: Safeguard) -> bool {
        self.without != Some(safeguard)
    }

    fn enter(&self, cpu: &mut Cpu, id: usize) {
        (cpu.loaded, cpu.departed) = (Some(id), None);
        let vm = cpu.vm();
        vm.nmi_pending |= std::mem::take(&mut vm.pmi_requested);
        if !vm.blocked_by_kvm && std::mem::take(&mut vm.pmi_deferred) {
            vm.nmi_pending |= vm.overflowed;
        }

        let Vm { nmi_pending, blocked_by_kvm, .. } = *vm;
        let seen = [
            (EntryFact::PmiArmed, true),
            (EntryFact::LvtpcInNmiMode, true),
            (EntryFact::NmiPending, nmi_pending || blocked_by_kvm),
        ];
        let direct = self.direct[id] && veto_direct(facts(&seen)).is_none();
        cpu.replay_due |= direct && self.has(Safeguard::Replay);
        cpu.may_block |= direct;
        cpu.place = Place::Guest { direct };
        if nmi_pending && !blocked_by_kvm {
            (cpu.vm().nmi_pending, cpu.vm().blocked_by_kvm) = (false, true);
            cpu.guest_takes_nmi();
        }
    }

    fn take_nmi(&self, cpu: &mut Cpu) {
        if cpu.place == (Place::Guest { direct: false }) {
            cpu.place = Place::BehindGif;
            return;
        }
        let nmi = cpu.latched.take().expect("an NMI is latched");
        let is_anothers = nmi.pmi_of.is_some() && nmi.pmi_of != cpu.loaded;
        if cpu.place == (Place::Guest { direct: true }) {
            cpu.misdelivered |= is_anothers;
            cpu.saw_swallowed_nmi |= nmi.hosts;
            cpu.nmis_blocked = true;
            return cpu.guest_takes_nmi();
        }

        let overflowed = cpu.loaded.is_some_and(|id| cpu.vms[id].overflowed);
        let route = route_on_svm(facts(&[
            (SvmFact::GuestArmedLvtpc, cpu.loaded.is_some()),
            (SvmFact::OverflowPending, overflowed && !cpu.overflow_is_old),
            (SvmFact::OwnNmiSent, cpu.own.is_some()),
            (SvmFact::GuestJustLeft, cpu.departed.is_some()),
            (SvmFact::HeldBackByGuest, cpu.unblocking),
        ]));
        if route.inject_pmi {
            cpu.misdelivered |= is_anothers;
            cpu.spare_pmi |= nmi == Nmi { own: true, ..Nmi::default() };
            cpu.vm().pmi_requested = true;
        }
        if route.defer_pmi && self.has(Safeguard::DeferHeldBack) {
            cpu.vm().pmi_deferred = true;
            cpu.saw_deferral |= nmi.pmi_of.is_some();
        }
        let is_taken = route.claim || route.excuse && self.has(Safeguard::Excuse);
        cpu.unknown_nmi |= (nmi.own || nmi.pmi_of.is_some()) && !is_taken && !cpu.host_context;
        (cpu.host_context, cpu.unblocking) = (false, false);
    }

    fn finish_own_nmi(&self, cpu: &mut Cpu) {
        // The probe has not come, so the guest blocks NMIs. It comes as soon as that ends.
        if cpu.nmis_blocked && self.has(Safeguard::Unblock) {
            (cpu.nmis_blocked, cpu.unblocking) = (false, true);
            cpu.vm().blocked_by_kvm = self.has(Safeguard::HandBlockingToKvm);
            return;
        }
        (cpu.own, cpu.overflow_is_old, cpu.may_block) = (None, false, false);
        cpu.place = Place::Host;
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
        // An NMI comes before the next instruction.
        if cpu.latched.is_some() && !cpu.nmis_blocked && cpu.place != Place::BehindGif {
            return allow(Event::TakeNmi, true);
        }
        let has_waited = !cpu.overflow_is_skidding() || !self.has(Safeguard::WaitForSkid);
        let vm = cpu.loaded.map(|id| cpu.vms[id]).unwrap_or_default();
        match cpu.place {
            _ if cpu.own == Some(Own::Announced) => allow(Event::SendOwnNmi, true),
            _ if cpu.own == Some(Own::Sent) => allow(Event::FinishOwnNmi, true),
            Place::Host => {
                for id in VMS {
                    let waits = cpu.departed.is_some_and(|departed| departed != id)
                        && cpu.skidding.is_some()
                        && self.has(Safeguard::WaitForLatePmi);
                    allow(Event::Enter(id), cpu.loaded.is_none_or(|loaded| loaded == id) && !waits);
                }
                allow(Event::Preempt, cpu.loaded.is_some() && has_waited);
                allow(Event::AnnounceOwnNmi, cpu.replay_due && has_waited);
            }
            Place::Guest { .. } => {
                let is_wound_back = !vm.overflowed && cpu.skidding.is_none();
                allow(Event::Overflow, is_wound_back && cpu.overflows < MAX_OVERFLOWS);
                allow(Event::Acknowledge, cpu.overflow_is_skidding());
                allow(Event::Serve, vm.must_serve);
                allow(Event::Iret, vm.in_handler && !vm.must_serve);
                allow(Event::Exit, true);
            }
            Place::BehindGif => allow(Event::Stgi, true),
            Place::FastPath => {
                let id = cpu.loaded.expect("a VM has exited");
                allow(Event::Enter(id), !vm.pmi_requested);
                // Only a guest that runs with interrupts off is probed, and a handler does.
                allow(Event::AnnounceOwnNmi, cpu.may_block && has_waited);
                allow(Event::TakeSlowPath, !cpu.may_block || !vm.in_handler);
            }
        }
    }

    fn next_state(&self, cpu: &Cpu, event: Event) -> Option<Cpu> {
        let mut cpu = cpu.clone();
        match event {
            Event::Enter(id) => self.enter(&mut cpu, id),
            Event::Overflow => {
                cpu.vm().overflowed = true;
                (cpu.skidding, cpu.overflows) = (cpu.loaded, cpu.overflows + 1);
            }
            Event::Acknowledge => cpu.vm().overflowed = false,
            Event::SkidEnds => cpu.latched.get_or_insert_default().pmi_of = cpu.skidding.take(),
            Event::HostNmi => {
                cpu.latched.get_or_insert_default().hosts = true;
                (cpu.host_context, cpu.host_nmis) = (true, cpu.host_nmis + 1);
            }
            Event::TakeNmi => self.take_nmi(&mut cpu),
            Event::Serve => (cpu.vm().overflowed, cpu.vm().must_serve) = (false, false),
            Event::Iret => {
                (cpu.vm().in_handler, cpu.nmis_blocked) = (false, false);
                if std::mem::take(&mut cpu.vm().blocked_by_kvm) {
                    cpu.place = Place::BehindGif;
                }
            }
            Event::Exit => cpu.place = Place::BehindGif,
            Event::Stgi => cpu.place = Place::FastPath,
            Event::TakeSlowPath => (cpu.place, cpu.may_block) = (Place::Host, false),
            Event::Preempt => cpu.departed = cpu.loaded.take(),
            Event::AnnounceOwnNmi => {
                let overflowed = cpu.loaded.is_some_and(|id| cpu.vms[id].overflowed);
                cpu.overflow_is_old = overflowed && self.has(Safeguard::IgnoreOldOverflow);
                cpu.own = Some(Own::Announced);
            }
            Event::SendOwnNmi => {
                cpu.latched.get_or_insert_default().own = true;
                cpu.replay_due &= cpu.place != Place::Host;
                cpu.own = Some(Own::Sent);
            }
            Event::FinishOwnNmi => self.finish_own_nmi(&mut cpu),
        }
        Some(cpu)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("no PMI is lost", |_, cpu: &Cpu| {
                VMS.into_iter().zip(cpu.vms).all(|(id, vm)| {
                    let in_hardware = [cpu.skidding, cpu.latched.and_then(|nmi| nmi.pmi_of)];
                    let in_kvm = vm.pmi_requested || vm.pmi_deferred || vm.nmi_pending;
                    !vm.overflowed || vm.must_serve || in_kvm || in_hardware.contains(&Some(id))
                })
            }),
            Property::always("no PMI reaches another VM", |_, cpu: &Cpu| !cpu.misdelivered),
            Property::always("nothing of the shim's is an unknown NMI", |_, cpu: &Cpu| {
                !cpu.unknown_nmi
            }),
            Property::always("the shim's own NMI is no PMI", |_, cpu: &Cpu| !cpu.spare_pmi),
            Property::always("no NMI interrupts a handler", |_, cpu: &Cpu| !cpu.nested_handler),
            Property::always("no host NMI with context is lost", |_, cpu: &Cpu| {
                !cpu.host_context || cpu.latched.is_some() || cpu.replay_due
            }),
            Property::always("only the fast path has NMIs blocked", |_, cpu: &Cpu| {
                cpu.place != Place::Host || !cpu.nmis_blocked
            }),
            Property::sometimes("a PMI is held back, if any can", |machine: &Self, cpu: &Cpu| {
                cpu.saw_deferral || !machine.direct.contains(&true)
            }),
            Property::sometimes(
                "a host NMI is swallowed, if any can",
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
        (Safeguard::Unblock, "only the fast path has NMIs blocked"),
        (Safeguard::HandBlockingToKvm, "no NMI interrupts a handler"),
        (Safeguard::DeferHeldBack, "no PMI is lost"),
        (Safeguard::WaitForSkid, "no PMI is lost"),
        (Safeguard::Excuse, "nothing of the shim's is an unknown NMI"),
        (Safeguard::WaitForLatePmi, "no PMI reaches another VM"),
        (Safeguard::IgnoreOldOverflow, "the shim's own NMI is no PMI"),
        (Safeguard::Replay, "no host NMI with context is lost"),
    ] {
        let machine = Machine { direct: [true, true], without: Some(safeguard) };
        let checker = search(machine, HasDiscoveries::AllOf([property].into()));
        assert!(checker.discovery(property).is_some(), "{safeguard:?}");
    }
}
