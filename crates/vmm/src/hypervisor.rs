//! Chooses between KVM and QEMU's translator.

use observe::Delegation;
use vmm_error::{Error, Result};
use vpmu_core::{Feature, Mode, Request, Scope};

use crate::config::{Config, Hypervisor, VmConfig};
use crate::kvm::{Host, Probe};
use crate::qemu::Qemu;

const SOFTWARE: Request = Request::Exactly(Mode::Software);

pub enum Choice {
    Kvm(Box<Host>),
    Qemu(Qemu),
}

/// The first of the options that only KVM can serve.
fn option_for_kvm(options: &Config) -> Option<String> {
    let of_pmu = match options.pmu {
        None | Some(Request::Auto | Request::Exactly(Mode::Off | Mode::Software)) => None,
        Some(Request::Passthrough) => Some("--pmu-passthrough".into()),
        Some(request) => Some(format!("--pmu mode={request}")),
    };
    let of_feature = Feature::ALL
        .iter()
        .zip(options.pmu_features())
        .find_map(|(feature, is_on)| is_on?.then(|| format!("--pmu {}=on", feature.name())));
    let others = [
        (options.pmu_scope == Some(Scope::Domain), "--pmu scope=domain"),
        (options.pmu_filter.is_some(), "--pmu allow= or deny="),
        (
            options.profile.iter().any(|profile| profile.delegation == Some(Delegation::Full)),
            "--profile delegation=full",
        ),
        (options.api_socket.is_some(), "--api-socket"),
        (options.restore.is_some(), "--restore"),
        (options.stats.is_some(), "--stats"),
        (options.energy.is_some(), "--energy"),
        (options.test_devices, "--test-devices"),
    ];
    of_pmu
        .or(of_feature)
        .or_else(|| others.into_iter().find_map(|(is_given, name)| is_given.then(|| name.into())))
}

/// The option by which the user has asked for QEMU, if any.
fn option_for_qemu(options: &Config) -> Option<&'static str> {
    let named = (options.hypervisor == Hypervisor::Qemu).then_some("--hypervisor qemu");
    named.or((options.pmu == Some(SOFTWARE)).then_some("--pmu mode=software"))
}

/// Refuses options that need different hypervisors.
pub fn check(options: &Config) -> Result<()> {
    let named = (options.hypervisor == Hypervisor::Kvm).then(|| "--hypervisor kvm".into());
    let Some((kvms, qemus)) =
        named.or_else(|| option_for_kvm(options)).zip(option_for_qemu(options))
    else {
        return Ok(());
    };
    Err(Error::new(format!(
        "{kvms} needs KVM, and with {qemus} the guest runs on QEMU's translator"
    ))
    .try_this("leave one of them out"))
}

/// QEMU in the place of a KVM that will not do, for the reason in `obstacle`.
fn fall_back(options: &Config, obstacle: Error, notify: &mut dyn FnMut(&str)) -> Result<Qemu> {
    if options.hypervisor == Hypervisor::Kvm || option_for_kvm(options).is_some() {
        return Err(obstacle);
    }
    let qemu = Qemu::find().map_err(|error| {
        let remedies = Vec::from_iter([&obstacle, &error].into_iter().filter_map(Error::remedy));
        Error::new(format!("{obstacle}; and {error}")).try_this(remedies.join(". Or for QEMU: "))
    })?;
    notify(&format!(
        "the guest runs on QEMU {}'s translator, which is slower than KVM and isolates less: {obstacle}",
        qemu.version
    ));
    Ok(qemu)
}

/// Under QEMU this settles the PMU's mode in `config`.
pub fn choose(
    options: &Config,
    config: &mut VmConfig,
    notify: &mut dyn FnMut(&str),
) -> Result<Choice> {
    let must_count = options.in_place().is_some_and(|place| place.measurement.is_some());
    let qemu = match option_for_qemu(options).is_none().then(Probe::open) {
        None => Qemu::find()?,
        Some(Err(obstacle)) => fall_back(options, obstacle, notify)?,
        Some(Ok(probe)) => match probe.plan(config)? {
            host if must_count && host.plan.mode() == Mode::Off && !config.pmu.is_off() => {
                let obstacle = Error::new("cannot count with KVM, as it has no PMU for the guest")
                    .try_this("`vmm-passthrough doctor`, which tells how to get one");
                fall_back(options, obstacle, notify)?
            }
            host => return Ok(Choice::Kvm(host.into())),
        },
    };
    if !config.pmu.is_off() {
        config.pmu.mode.0 = SOFTWARE;
        notify(
            "the PMU mode is software: its counts are not hardware figures, and a cycle is one instruction",
        );
    }
    Ok(Choice::Qemu(qemu))
}
