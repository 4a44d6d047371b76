//! What each route does. Those that Cloud Hypervisor has keep its bodies and status codes.

use log::debug;
use serde::Deserialize;
use serde_json::{Value, json};
use vmm_error::{Remedy, Result};
use vpmu_core::{Mode, Request as PmuRequest};

use super::http::{Request, Response, Status};
use super::{metrics, observing};
use crate::config::{Restore, folder_of_url, parse_json, parse_vm_config};
use crate::lifecycle::{Origin, VmState, Vmm};
use crate::snapshot;
use crate::supervisor::Supervisor;

type Route = (&'static str, &'static str, fn(&mut Vmm, &[u8]) -> Result<Response>);

const ROUTES: &[Route] = &[
    ("GET", "/api/v1/vmm.ping", ping),
    ("PUT", "/api/v1/vmm.shutdown", quit),
    ("PUT", "/api/v1/vm.create", create),
    ("PUT", "/api/v1/vm.boot", |vmm, _| vmm.boot().map(Into::into)),
    ("PUT", "/api/v1/vm.reboot", |vmm, _| vmm.reboot().map(Into::into)),
    ("PUT", "/api/v1/vm.shutdown", |vmm, _| vmm.shutdown().map(|_| ().into())),
    ("PUT", "/api/v1/vm.delete", |vmm, _| vmm.delete().map(Into::into)),
    ("PUT", "/api/v1/vm.power-button", |vmm, _| {
        vmm.booted()?.vm.devices.press_power_button().map(Into::into)
    }),
    ("GET", "/api/v1/vm.info", info),
    ("GET", "/api/v1/vm.counters", counters),
    ("PUT", "/api/v1/vm.pause", |vmm, _| vmm.pause().map(Into::into)),
    ("PUT", "/api/v1/vm.resume", |vmm, _| vmm.resume().map(Into::into)),
    ("PUT", "/api/v1/vm.nmi", |vmm, _| vmm.booted()?.vm.inject_nmi().map(Into::into)),
    ("PUT", "/api/v1/vm.snapshot", save),
    ("PUT", "/api/v1/vm.restore", restore),
    ("GET", "/api/v1/vm.pmu", pmu),
    ("PUT", "/api/v1/vm.pmu", change_pmu),
    ("PUT", "/api/v1/vm.profile-start", observing::start_profile),
    ("PUT", "/api/v1/vm.profile-stop", observing::stop_profile),
    ("PUT", "/api/v1/vm.energy-start", observing::start_meter),
    ("PUT", "/api/v1/vm.energy-stop", observing::stop_meter),
    ("GET", "/api/v1/vm.energy", observing::read_meter),
    ("GET", "/metrics", |vmm, _| metrics::render(vmm.booted()?)),
];

pub fn answer(Request { method, path, body, .. }: &Request, vmm: &mut Vmm) -> Response {
    let at_path = || ROUTES.iter().filter(|route| route.1 == path);
    let response = match (at_path().find(|route| route.0 == method), at_path().next()) {
        (Some((.., handle)), _) => handle(vmm, body).unwrap_or_else(|error| (&error).into()),
        (None, Some((usual, ..))) => {
            Response::refusal(Status::BadRequest, format!("{path} takes no {method}"), usual)
        }
        (None, None) => Response::refusal(
            Status::NotFound,
            format!("there is no route {path}"),
            "/api/v1/vmm.ping",
        ),
    };
    debug!("{method} {path:?}: {:?}", response.status);
    response
}

fn ping(_: &mut Vmm, _: &[u8]) -> Result<Response> {
    let version = env!("CARGO_PKG_VERSION");
    Ok(json!({"build_version": version, "version": version, "pid": std::process::id(), "features": ["kvm"]}).into())
}

fn quit(vmm: &mut Vmm, _: &[u8]) -> Result<Response> {
    vmm.quit();
    Ok(().into())
}

fn create(vmm: &mut Vmm, body: &[u8]) -> Result<Response> {
    let config = parse_vm_config(body, &vmm.options.defaults_for_api())?;
    vmm.create(config, Origin::Api).map(Into::into)
}

fn info(vmm: &mut Vmm, _: &[u8]) -> Result<Response> {
    let provider = vmm.booted().ok().and_then(|supervisor| supervisor.vm.pmu_provider());
    let (config, state) = vmm.info()?;
    let size = config.memory.size;
    Ok(json!({"config": config, "state": state, "memory_actual_size": size, "pmu_provider": provider}).into())
}

fn counters(vmm: &mut Vmm, _: &[u8]) -> Result<Response> {
    let devices =
        vmm.booted()?.vm.devices.virtio.iter().map(|device| (&device.name, device.counters()));
    let counted = devices.filter(|(_, counters)| !counters.is_empty());
    Ok(Value::from_iter(counted.map(|(name, counters)| (name, Value::from_iter(counters)))).into())
}

fn save(vmm: &mut Vmm, body: &[u8]) -> Result<Response> {
    #[derive(Deserialize)]
    struct Body {
        destination_url: String,
    }
    let folder =
        folder_of_url(&parse_json::<Body>(body)?.destination_url).in_field("destination_url")?;
    snapshot::save(&vmm.in_state(&[VmState::Paused])?.vm, &folder).map(Into::into)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PmuChange {
    mode: Mode,
}

fn restore(vmm: &mut Vmm, body: &[u8]) -> Result<Response> {
    #[derive(Deserialize)]
    struct Body {
        source_url: String,
        #[serde(default)]
        resume: bool,
        pmu: Option<PmuChange>,
    }
    let Body { source_url, resume, pmu } = parse_json(body)?;
    let restore = Restore::from_url(&source_url).in_field("source_url")?;
    vmm.restore(&restore, pmu.map(|pmu| PmuRequest::Exactly(pmu.mode)))?;
    if resume { vmm.resume() } else { Ok(()) }.map(Into::into)
}

fn pmu(vmm: &mut Vmm, _: &[u8]) -> Result<Response> {
    let vm = &vmm.booted()?.vm;
    let mut description = json!(vm.config().pmu);
    description["statistics"] = json!(vm.kvm()?.pmu.statistics()?);
    Ok(description.into())
}

fn change_pmu(vmm: &mut Vmm, body: &[u8]) -> Result<Response> {
    let PmuChange { mode } = parse_json(body)?;
    let Supervisor { vm, observers, .. } = vmm.booted()?;
    observers.change_pmu_mode(vm, mode)?;
    let notice = vm.kvm()?.pmu.notice();
    notice.as_deref().map(&mut vmm.notify);
    Ok(().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn openapi_file_has_exactly_the_routes() {
        let file = std::fs::read_to_string(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../../docs/openapi.yaml"
        ))
        .unwrap();
        let (mut path, mut described) = ("", Vec::new());
        for line in file.lines().filter_map(|line| line.strip_suffix(':')) {
            match line {
                "    get" | "    put" => described.push((line.trim().to_uppercase(), path)),
                _ if line.starts_with("  /") => path = line.trim(),
                _ => {}
            }
        }
        let served: Vec<_> =
            ROUTES.iter().map(|&(method, path, _)| (method.to_owned(), path)).collect();
        assert_eq!(described, served);
    }
}
