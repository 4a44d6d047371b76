//! Users of `vpmu-core`.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::os::fd::AsRawFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::FromStr;

use serde::Serialize;
use serde::de::DeserializeOwned;
use vpmu_core::{
    Cpu, Cr3Run, Cr3Trace, Cr3Tracer, Demotions, Error, Event, EventFilter, Exits, FilterError,
    HostPmu, Ioctl, Mode, Owner, Plan, Pmis, PmuState, Refusal, Request, Scope, Shim, Statistics,
    Switches, Thread, UnknownMode, VcpuPmu, Vendor, VmPmu,
};

fn cr3_run_type(value: &Cr3Run) {
    let Cr3Run { address_space, start, end, cycles, dropped_cycles, dropped_runs, cpu, .. } = value;
    let _: &u64 = address_space;
    let _: &u64 = start;
    let _: &u64 = end;
    let _: &u64 = cycles;
    let _: &u64 = dropped_cycles;
    let _: &u32 = dropped_runs;
    let _: &u32 = cpu;
    fn is(_: &(impl Copy + Default + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn cr3_trace_type(value: &Cr3Trace) {
    fn is(_: &(impl Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn cr3_trace_drain(this: &mut Cr3Trace, sink: impl FnMut(Cr3Run)) {
    let _: Result<(), Error> = Cr3Trace::drain(this, sink);
}

fn cr3_tracer_type(value: &Cr3Tracer) {
    fn is(_: &(impl Copy + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn cr3_tracer_probe(kvm: &impl AsRawFd) {
    let _: Option<Cr3Tracer> = Cr3Tracer::probe(kvm);
}

fn cr3_tracer_start(this: Cr3Tracer, vcpu: &impl AsRawFd) {
    let _: Result<Cr3Trace, Error> = Cr3Tracer::start(this, vcpu);
}

fn error_type(value: &Error) {
    match value {
        Error::Refused { mode, refusal, .. } => {
            let _: (&Mode, &Refusal) = (mode, refusal);
        }
        Error::Unavailable { feature, mode, refusal, .. } => {
            let _: (&&'static str, &Mode, &Refusal) = (feature, mode, refusal);
        }
        Error::OutOfOrder { action, when, .. } => {
            let _: (&&'static str, &&'static str) = (action, when);
        }
        Error::StateDoesNotFit { reason, .. } => {
            let _: &String = reason;
        }
        Error::Kernel { action, source, .. } => {
            let _: (&&'static str, &std::io::Error) = (action, source);
        }
        _ => unreachable!(),
    }
    fn is(_: &(impl Send + Sync + std::error::Error)) {}
    is(value);
}

fn error_remedy(this: &Error) {
    let _: Option<String> = Error::remedy(this);
}

fn event_type(value: &Event) {
    fn is(
        _: &(
             impl Copy
             + Ord
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
             + FromStr
         ),
    ) {
    }
    is(value);
}

fn event_filter_type(value: &EventFilter) {
    fn is(
        _: &(
             impl Clone
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn event_filter_new(allow: Option<&[Event]>, deny: &[Event]) {
    let _: Result<EventFilter, FilterError> = EventFilter::new(allow, deny);
}

fn filter_error_type(value: &FilterError) {
    match value {
        FilterError::UnknownEvent(f0) => {
            let _: &String = f0;
        }
        FilterError::TooLong => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Clone + Eq + Send + Sync + std::error::Error + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn cpu_type(value: &Cpu) {
    let Cpu { vendor, model, hybrid, perfmon_version, general_counters, fixed_counters, .. } =
        value;
    let _: &Vendor = vendor;
    let _: &String = model;
    let _: &bool = hybrid;
    let _: &u8 = perfmon_version;
    let _: &u8 = general_counters;
    let _: &u8 = fixed_counters;
    fn is(_: &(impl Clone + Send + Sync + Serialize + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn cpu_probe() {
    let _: Cpu = Cpu::probe();
}

fn host_pmu_type(value: &HostPmu) {
    let HostPmu { cpu, kvm_has_pmu, shim, owner, .. } = value;
    let _: &Cpu = cpu;
    let _: &bool = kvm_has_pmu;
    let _: &Option<Shim> = shim;
    let _: &Owner = owner;
    fn is(_: &(impl Clone + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn host_pmu_probe(kvm: &impl AsRawFd) {
    let _: Result<HostPmu, Error> = HostPmu::probe(kvm);
}

fn host_pmu_has_lbr(this: &HostPmu) {
    let _: bool = HostPmu::has_lbr(this);
}

fn host_pmu_refusal(this: &HostPmu, mode: Mode) {
    let _: Option<Refusal> = HostPmu::refusal(this, mode);
}

fn host_pmu_plan(this: &HostPmu, request: Request) {
    let _: Result<Plan, Error> = HostPmu::plan(this, request);
}

fn owner_type(value: &Owner) {
    match value {
        Owner::Nobody
        | Owner::NmiWatchdog
        | Owner::HostPerf
        | Owner::Guests
        | Owner::Shared
        | Owner::Unknown => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Copy + Eq + Send + Sync + Serialize + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn shim_type(value: &Shim) {
    let Shim { abi_version, vms, .. } = value;
    let _: &u32 = abi_version;
    let _: &u32 = vms;
    fn is(_: &(impl Clone + Send + Sync + Serialize + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn vendor_type(value: &Vendor) {
    match value {
        Vendor::Intel | Vendor::Amd | Vendor::Other => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Copy + Eq + Send + Sync + Serialize + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn ioctl_type(value: &Ioctl) {
    let Ioctl { name, request, .. } = value;
    let _: &&'static str = name;
    let _: &u64 = request;
    fn is(_: &(impl Copy + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn thread_type(value: &Thread) {
    match value {
        Thread::Setup | Thread::Control | Thread::Vcpu => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Copy + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn ioctls(thread: Thread) {
    let _: Vec<Ioctl> = vpmu_core::ioctls(thread);
}

fn mode_type(value: &Mode) {
    match value {
        Mode::Off
        | Mode::Emulated
        | Mode::Mediated
        | Mode::Deferred
        | Mode::Direct
        | Mode::Trusted => {}
        _ => unreachable!(),
    }
    fn is(
        _: &(
             impl Copy
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + Display
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

const _: &[Mode] = Mode::ALL;

fn mode_name(this: Mode) {
    let _: &'static str = Mode::name(this);
}

fn mode_is_passthrough(this: Mode) {
    let _: bool = Mode::is_passthrough(this);
}

fn request_type(value: &Request) {
    match value {
        Request::Exactly(f0) => {
            let _: &Mode = f0;
        }
        Request::Passthrough | Request::Auto => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Copy + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe + FromStr)) {}
    is(value);
}

fn scope_type(value: &Scope) {
    match value {
        Scope::Guest | Scope::Domain => {}
        _ => unreachable!(),
    }
    fn is(
        _: &(
             impl Copy
             + Default
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn unknown_mode_type(value: &UnknownMode) {
    fn is(_: &(impl Clone + Send + Sync + std::error::Error + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn plan_type(value: &Plan) {
    fn is(_: &(impl Clone + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn plan_mode(this: &Plan) {
    let _: Mode = Plan::mode(this);
}

fn plan_notice(this: &Plan) {
    let _: Option<&str> = Plan::notice(this);
}

fn plan_with_scope(this: Plan, scope: Scope) {
    let _: Result<Plan, Error> = Plan::with_scope(this, scope);
}

fn plan_with_lbr(this: Plan) {
    let _: Result<Plan, Error> = Plan::with_lbr(this);
}

fn plan_enable(this: &Plan, vm: &impl AsRawFd) {
    let _: Result<VmPmu, Error> = Plan::enable(this, vm);
}

fn refusal_type(value: &Refusal) {
    match value {
        Refusal::PerfmonVersion(f0) => {
            let _: &u8 = f0;
        }
        Refusal::Unknown(f0) => {
            let _: &u32 = f0;
        }
        Refusal::NotIntel
        | Refusal::HybridCpu
        | Refusal::NoPmu
        | Refusal::NoFullWidthWrites
        | Refusal::NoShim
        | Refusal::VmxSetup
        | Refusal::Fred
        | Refusal::NotPermitted
        | Refusal::HeldByWatchdog
        | Refusal::HeldByHostPerf
        | Refusal::HeldByGuests
        | Refusal::NoIrqchip
        | Refusal::NotShared
        | Refusal::GuestFeatures
        | Refusal::NoRawIo
        | Refusal::DomainScope
        | Refusal::NoLbr
        | Refusal::PmuIsOff
        | Refusal::FixedByCpuid => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Copy + Eq + Send + Sync + std::error::Error + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn refusal_remedy(this: Refusal, mode: Mode) {
    let _: String = Refusal::remedy(this, mode);
}

fn demotions_type(value: &Demotions) {
    let Demotions { blocking, flooding, .. } = value;
    let _: &u64 = blocking;
    let _: &u64 = flooding;
    fn is(
        _: &(
             impl Copy
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn exits_type(value: &Exits) {
    let Exits { total, by_reason, .. } = value;
    let _: &u64 = total;
    let _: &BTreeMap<String, u64> = by_reason;
    fn is(
        _: &(
             impl Clone
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn pmis_type(value: &Pmis) {
    let Pmis { direct, trapped, reinjected, emulated, .. } = value;
    let _: &u64 = direct;
    let _: &u64 = trapped;
    let _: &u64 = reinjected;
    let _: &u64 = emulated;
    fn is(
        _: &(
             impl Copy
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn statistics_type(value: &Statistics) {
    let Statistics {
        format_version,
        mode,
        exits,
        pmis,
        entries_not_direct,
        pmu_switches,
        nmi_replays,
        replay_requests,
        demotions,
        ..
    } = value;
    let _: &u32 = format_version;
    let _: &Mode = mode;
    let _: &Exits = exits;
    let _: &Pmis = pmis;
    let _: &BTreeMap<String, u64> = entries_not_direct;
    let _: &Switches = pmu_switches;
    let _: &u64 = nmi_replays;
    let _: &u64 = replay_requests;
    let _: &Demotions = demotions;
    fn is(
        _: &(
             impl Clone
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn statistics_warning(this: &Statistics) {
    let _: Option<String> = Statistics::warning(this);
}

fn switches_type(value: &Switches) {
    let Switches { loads, saves, refused, .. } = value;
    let _: &u64 = loads;
    let _: &u64 = saves;
    let _: &u64 = refused;
    fn is(
        _: &(
             impl Copy
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn pmu_state_type(value: &PmuState) {
    fn is(
        _: &(
             impl Clone
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn vcpu_pmu_type(value: &VcpuPmu) {
    fn is(_: &(impl Copy + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn vcpu_pmu_owns_msr(this: &VcpuPmu, number: u32) {
    let _: bool = VcpuPmu::owns_msr(this, number);
}

fn vcpu_pmu_save(this: &VcpuPmu, vcpu: &impl AsRawFd) {
    let _: Result<PmuState, Error> = VcpuPmu::save(this, vcpu);
}

fn vcpu_pmu_restore(this: &VcpuPmu, vcpu: &impl AsRawFd, state: &PmuState) {
    let _: Result<(), Error> = VcpuPmu::restore(this, vcpu, state);
}

fn vm_pmu_type(value: &VmPmu) {
    fn is(_: &(impl Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn vm_pmu_mode(this: &VmPmu) {
    let _: Mode = VmPmu::mode(this);
}

fn vm_pmu_change_mode(this: &mut VmPmu, vm: &impl AsRawFd, mode: Mode) {
    let _: Result<(), Error> = VmPmu::change_mode(this, vm, mode);
}

fn vm_pmu_set_filter(this: &VmPmu, vm: &impl AsRawFd, filter: &EventFilter) {
    let _: Result<(), Error> = VmPmu::set_filter(this, vm, filter);
}

fn vm_pmu_adjust_cpuid(this: &VmPmu, leaf: u32, subleaf: u32, registers: [u32; 4]) {
    let _: [u32; 4] = VmPmu::adjust_cpuid(this, leaf, subleaf, registers);
}

fn vm_pmu_add_vcpu(this: &mut VmPmu, vcpu: &impl AsRawFd) {
    let _: Result<VcpuPmu, Error> = VmPmu::add_vcpu(this, vcpu);
}

fn vm_pmu_statistics(this: &VmPmu) {
    let _: Result<Statistics, Error> = VmPmu::statistics(this);
}
