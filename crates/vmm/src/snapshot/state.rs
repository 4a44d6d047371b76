//! All of a snapshot but the guest's memory.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vmm_error::{Context, Error, Kind, Remedy, Result};
use vpmu_core::Mode;

use super::kvm_state::{VcpuState, VmState};
use super::{elapsed, file, v1};
use crate::config::{Config, VmConfig};
use crate::device_manager::DevicesState;
use crate::kvm::Probe;
use crate::vm::Vm;

#[derive(Serialize, Deserialize)]
struct State<Description> {
    #[serde(alias = "hardware")]
    config: Description,
    vcpus: Vec<VcpuState>,
    vm: VmState,
    devices: DevicesState,
}

fn parse(version: u32, json: &[u8]) -> serde_json::Result<State<VmConfig>> {
    if version > 1 {
        return serde_json::from_slice(json);
    }
    let State::<v1::Hardware> { config, vcpus, vm, devices } = serde_json::from_slice(json)?;
    Ok(State { config: config.into(), vcpus, vm, devices })
}

pub fn save(vm: &Vm, folder: &Path) -> Result<()> {
    let action = format!("save the VM to {folder:?}");
    if let Some(device) = vm.config().device_with_outside_state() {
        return Err(Error::new(format!("cannot {action}: it has {device}, whose open files and connections no snapshot can hold"))
            .try_this("a VM with --disk, --copy or --net tap= instead")
            .with_kind(Kind::Conflict));
    }
    if !vm.config().has_exact_paths() {
        return Err(Error::new(format!(
            "cannot {action}: the path of a device or a result is not UTF-8"
        ))
        .try_this("start it with another path to that file")
        .with_kind(Kind::Conflict));
    }
    let msrs = vm.kvm()?.host.kvm.get_msr_index_list().cannot("list KVM's MSRs")?;
    let state = State {
        config: vm.config(),
        vcpus: vm.vcpus()?.each(move |vcpu| VcpuState::save(vcpu, msrs.as_slice()))?,
        vm: VmState::save(&vm.kvm()?.fd)?,
        devices: vm.devices.save()?,
    };
    file::save(folder, &serde_json::to_vec(&state).cannot(&action)?, vm.memory())
        .cannot(&action)
        .or_try("a folder that you can write to, with room for the guest's memory")
        .in_field("destination_url")
}

/// The VM is paused. `prepare` runs once its configuration is known, before its memory is mapped.
pub fn restore<T>(
    folder: &Path,
    options: &Config,
    prepare: impl FnOnce(&VmConfig) -> Result<T>,
    notify: &mut dyn FnMut(&str),
) -> Result<(Vm, T)> {
    const ANOTHER: &str = "a whole snapshot, from vm.snapshot of this release or an earlier one";
    let action = format!("restore the snapshot in {folder:?}");
    let unusable = |error: Error| error.try_this(ANOTHER).in_field("source_url");
    let (json, memory) = file::open(folder).cannot(&action).map_err(unusable)?;
    let State { mut config, vcpus, vm: vm_state, devices } =
        parse(memory.version, &json).cannot(&action).map_err(unusable)?;
    if vcpus.len() != config.cpus.boot_vcpus as usize {
        return Err(unusable(Error::new(format!("cannot {action}: it lacks a vCPU"))));
    }

    let saved = config.pmu.clone();
    options.amend_saved(&mut config)?;
    let host = Probe::open()?.plan(&config)?;
    if (host.plan.mode() == Mode::Off) != saved.is_off() {
        return Err(Error::new(format!("cannot {action}: a guest cannot gain or lose its PMU"))
            .try_this(format!("--pmu mode={}, which it was saved in", saved.mode.0))
            .in_field("pmu.mode"));
    }
    host.plan.notice().map(&mut *notify);

    let prepared = prepare(&config)?;
    let mut gap = Ok(Duration::ZERO);
    let mut vm = Vm::on_kvm(host, config, options, notify, |vm, _| {
        memory.load_into(&vm.memory).cannot(&action).map_err(unusable)?;
        let create = |(index, state): (u32, &VcpuState)| {
            vm.create_vcpu(index, &state.cpuid(&vm.host.cpuid, &vm.pmu)?)
        };
        // KVM keeps TSCs in step if each is set close to the last one written. Creating a vCPU counts
        // as writing zero, so all are created before any is set.
        let created = (0..).zip(&vcpus).map(create).collect::<Result<Vec<_>>>()?;
        gap = elapsed::since(vm_state.saved_at(&vcpus, &vm.memory));
        let gap = gap.clone().unwrap_or_default();
        created.iter().zip(&vcpus).try_for_each(|(vcpu, state)| state.restore(vcpu, gap))?;
        Ok(created)
    })?;
    vm.vcpus()?.each(move |vcpu| vcpus[vcpu.index as usize].restore_pmu(vcpu))?;
    vm_state
        .restore(&vm.kvm()?.fd, gap.inspect_err(|notice| notify(notice)).unwrap_or_default())?;
    vm.devices.restore(devices)?;
    if !vm.devices.reseed(vm.memory())? {
        notify(
            "the guest's random numbers may repeat those of other restores until it reseeds, as Linux does each minute; boot it in this release, with a kernel that has VMGENID",
        );
    }
    Ok((vm, prepared))
}
