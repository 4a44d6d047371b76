//! What each route does. Those that Cloud Hypervisor has keep its bodies and status codes.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use vpmu_core::{Mode, Request as PmuRequest};

use super::http::{Request, Response, Status};
use super::{metrics, observing};
use crate::ending::{Ending, Stop};
use crate::error::Error;
use crate::hardware::Hardware;
use crate::machine::Machine;
use crate::{Config, Restore, snapshot};

/// A VMM has at most one VM in its life.
pub enum Vm<'a> {
    /// It may yet be restored, and this takes the notices of that.
    Absent(&'a mut dyn FnMut(&str)),
    Live(&'a mut Machine),
    ShutDown(&'a Hardware),
}

/// What a request leaves for the caller to do.
pub enum Outcome {
    /// With whether it is to run at once.
    Restored(Box<Machine>, bool),
    Stopped(Stop),
}

pub struct Call<'a, 'vm> {
    vm: &'a mut Vm<'vm>,
    pub config: &'a Config,
    pub body: &'a [u8],
    outcome: Option<Outcome>,
}

pub type Answer = Result<Response, Response>;
type Route = (&'static str, &'static str, fn(&mut Call) -> Answer);

const ROUTES: &[Route] = &[
    ("GET", "/api/v1/vmm.ping", ping),
    ("PUT", "/api/v1/vmm.shutdown", |call| call.stop(Stop::Ended(Ending::Quit))),
    ("GET", "/api/v1/vm.info", info),
    ("GET", "/api/v1/vm.counters", counters),
    ("PUT", "/api/v1/vm.pause", |call| done(call.machine_that_is_paused(false)?.pause())),
    ("PUT", "/api/v1/vm.resume", resume),
    ("PUT", "/api/v1/vm.shutdown", |call| {
        call.machine().map(drop).and_then(|()| call.stop(Stop::ShutDown))
    }),
    ("PUT", "/api/v1/vm.nmi", |call| done(call.machine()?.inject_nmi())),
    ("PUT", "/api/v1/vm.snapshot", save),
    ("PUT", "/api/v1/vm.restore", restore),
    ("GET", "/api/v1/vm.pmu", pmu),
    ("PUT", "/api/v1/vm.pmu", change_pmu),
    ("PUT", "/api/v1/vm.profile-start", observing::start_profile),
    ("PUT", "/api/v1/vm.profile-stop", observing::stop_profile),
    ("PUT", "/api/v1/vm.energy-start", observing::start_meter),
    ("PUT", "/api/v1/vm.energy-stop", observing::stop_meter),
    ("GET", "/api/v1/vm.energy", observing::read_meter),
    ("GET", "/metrics", |call| Ok(metrics::render(call.machine()?)?)),
];

pub fn answer(request: &Request, vm: &mut Vm, config: &Config) -> (Response, Option<Outcome>) {
    let Request { method, path, body, .. } = request;
    let mut call = Call { vm, config, body, outcome: None };
    let at_path = || ROUTES.iter().filter(|route| route.1 == path);
    let response = match (at_path().find(|route| route.0 == method), at_path().next()) {
        (Some((.., handle)), _) => handle(&mut call).unwrap_or_else(|failure| failure),
        (None, Some((usual, ..))) => {
            Response::refusal(Status::BadRequest, format!("{path} takes no {method}"), usual)
        }
        (None, None) => Response::refusal(
            Status::NotFound,
            format!("there is no route {path}"),
            "/api/v1/vmm.ping",
        ),
    };
    (response, call.outcome)
}

impl From<Error> for Response {
    fn from(error: Error) -> Self {
        Self::failure(Status::InternalServerError, &error)
    }
}

pub fn done(result: Result<(), Error>) -> Answer {
    Ok(result.map(|()| Response::DONE)?)
}

pub fn bad_request(error: Error) -> Response {
    Response::failure(Status::BadRequest, &error)
}

fn no_vm() -> Response {
    Response::refusal(Status::NotFound, "there is no VM", "vm.restore")
}

impl Call<'_, '_> {
    pub fn machine(&mut self) -> Result<&mut Machine, Response> {
        match self.vm {
            Vm::Live(machine) => Ok(machine),
            Vm::Absent(_) => Err(no_vm()),
            Vm::ShutDown(_) => Err(Response::refusal(
                Status::MethodNotAllowed,
                "the VM has been shut down",
                "vmm.shutdown",
            )),
        }
    }

    fn machine_that_is_paused(&mut self, paused: bool) -> Result<&mut Machine, Response> {
        let machine = self.machine()?;
        let (cause, remedy) = if paused {
            ("the VM is running", "vm.pause first")
        } else {
            ("the VM is paused", "vm.resume")
        };
        if machine.is_paused() == paused {
            Ok(machine)
        } else {
            Err(Response::refusal(Status::MethodNotAllowed, cause, remedy))
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Response> {
        serde_json::from_slice(self.body).map_err(|error| {
            Response::refusal(
                Status::BadRequest,
                format!("the body is not right: {error}"),
                "JSON as openapi.yaml describes",
            )
        })
    }

    fn stop(&mut self, stop: Stop) -> Answer {
        self.outcome = Some(Outcome::Stopped(stop));
        Ok(Response::DONE)
    }
}

fn ping(_: &mut Call) -> Answer {
    let version = env!("CARGO_PKG_VERSION");
    Ok(Response::json(
        &json!({"build_version": version, "version": version, "pid": std::process::id(), "features": ["kvm"]}),
    ))
}

fn describe_pmu(hardware: &Hardware) -> Value {
    json!({"mode": hardware.pmu_mode, "scope": hardware.pmu_scope, "lbr": hardware.pmu_lbr})
}

fn info(call: &mut Call) -> Answer {
    let (hardware, state) = match &*call.vm {
        Vm::Absent(_) => return Err(no_vm()),
        Vm::Live(machine) => {
            (&machine.hardware, if machine.is_paused() { "Paused" } else { "Running" })
        }
        Vm::ShutDown(hardware) => (*hardware, "Shutdown"),
    };
    let text = |path: &std::path::PathBuf| path.to_string_lossy().into_owned();
    let disks = hardware
        .disks
        .iter()
        .map(|disk| json!({"path": text(&disk.path), "readonly": disk.readonly}));
    let mac = |bytes: [u8; 6]| bytes.map(|byte| format!("{byte:02x}")).join(":");
    let nets = hardware.nets.iter().map(|net| json!({"tap": net.tap, "mac": net.mac.map(mac)}));
    let Config { kernel, initramfs, cmdline, .. } = call.config;
    Ok(Response::json(&json!({
        "config": {
            "cpus": {"boot_vcpus": hardware.cpus, "max_vcpus": hardware.cpus},
            "memory": {"size": hardware.memory},
            "payload": {"kernel": kernel.as_ref().map(text), "initramfs": initramfs.as_ref().map(text), "cmdline": cmdline},
            "disks": disks.collect::<Value>(),
            "net": nets.collect::<Value>(),
            "rng": hardware.rng.as_ref().map(|source| json!({"src": text(source)})),
            "pmu": describe_pmu(hardware),
        },
        "state": state,
        "memory_actual_size": hardware.memory,
    })))
}

fn counters(call: &mut Call) -> Answer {
    let slots = call.machine()?.devices.virtio.iter().map(|slot| (&slot.name, slot.counters()));
    let counted = slots.filter(|(_, counters)| !counters.is_empty());
    Ok(Response::json(
        &counted.map(|(name, counters)| (name, Value::from_iter(counters))).collect(),
    ))
}

fn resume(call: &mut Call) -> Answer {
    call.machine_that_is_paused(true)?.resume();
    Ok(Response::DONE)
}

fn save(call: &mut Call) -> Answer {
    #[derive(Deserialize)]
    struct Body {
        destination_url: String,
    }
    let folder =
        snapshot::folder_of_url(&call.parse::<Body>()?.destination_url).map_err(bad_request)?;
    done(snapshot::save(call.machine_that_is_paused(true)?, &folder))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PmuChange {
    mode: Mode,
}

fn restore(call: &mut Call) -> Answer {
    #[derive(Deserialize)]
    struct Body {
        source_url: String,
        #[serde(default)]
        resume: bool,
        pmu: Option<PmuChange>,
    }
    let Body { source_url, resume, pmu } = call.parse()?;
    let Vm::Absent(notify) = call.vm else {
        return Err(Response::refusal(
            Status::NotFound,
            "this VMM has had its VM",
            "another VMM, with only --api-socket",
        ));
    };
    let restore = Restore::from_url(&source_url).map_err(bad_request)?;
    let pmu = pmu.map(|pmu| PmuRequest::Exactly(pmu.mode)).or(call.config.pmu);
    let machine = snapshot::restore(&restore, &Config { pmu, ..call.config.clone() }, notify)?;
    call.outcome = Some(Outcome::Restored(machine.into(), resume));
    Ok(Response::DONE)
}

fn pmu(call: &mut Call) -> Answer {
    let machine = call.machine()?;
    let mut description = describe_pmu(&machine.hardware);
    description["statistics"] = json!(machine.vm.pmu.statistics().map_err(Error::from)?);
    Ok(Response::json(&description))
}

fn change_pmu(call: &mut Call) -> Answer {
    let PmuChange { mode } = call.parse()?;
    let machine = call.machine()?;
    if machine.profiling.is_some() {
        let cause = "a profile is being recorded, by a method that suits the present mode";
        return Err(Response::refusal(Status::Conflict, cause, "vm.profile-stop first"));
    }
    machine.change_pmu_mode(mode).map_err(|error| Response::failure(Status::Conflict, &error))?;
    Ok(Response::DONE)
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
