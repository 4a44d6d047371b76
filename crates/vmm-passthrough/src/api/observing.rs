//! The routes of profiles and of energy.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use vm_profile::format::Source;

use super::http::{Response, Status};
use super::routes::{Answer, Call, bad_request, done};
use crate::energy::{Meter, joules};
use crate::{Delegation, Energy, Profile, Tracer, snapshot};

fn conflict(cause: &str, remedy: &str) -> Answer {
    Err(Response::refusal(Status::Conflict, cause, remedy))
}

pub fn start_profile(call: &mut Call) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        destination_url: String,
        period: Option<u64>,
        delegation: Option<Delegation>,
    }
    let Body { destination_url, period, delegation } = call.parse()?;
    let usual = Profile::new(snapshot::folder_of_url(&destination_url).map_err(bad_request)?);
    let profile = Profile { period: period.unwrap_or(usual.period), delegation, ..usual };
    profile.validate().map_err(bad_request)?;

    let config = call.config;
    let machine = call.machine()?;
    if machine.profiling.is_some() {
        return conflict("a profile is being recorded already", "vm.profile-stop first");
    }
    let begun = machine.start_profile(&profile, config)?;
    let source = if begun.source == Source::Pmu { "pmu" } else { "timer" };
    Ok(Response::json(
        &json!({"source": source, "delegation": begun.delegation, "notice": begun.notice}),
    ))
}

pub fn stop_profile(call: &mut Call) -> Answer {
    let machine = call.machine()?;
    if machine.profiling.is_none() {
        return conflict("no profile is being recorded", "vm.profile-start");
    }
    done(machine.stop_profile())
}

fn describe(meter: &Meter) -> Response {
    Response::json(&json!({
        "vm": meter.ledger.vm,
        "tracer": meter.tracer(),
        "seconds": meter.ledger.seconds(),
        "joules": joules(meter.ledger.totals.measured),
        "microjoules": meter.ledger.totals.measured,
        "has_baseline": meter.has_baseline(),
        "losses": meter.losses(),
        "consumers": meter.ledger.rows(),
    }))
}

fn no_meter() -> Answer {
    conflict("energy is not being measured", "vm.energy-start")
}

pub fn start_meter(call: &mut Call) -> Answer {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Body {
        tracer: Option<Tracer>,
        out: Option<PathBuf>,
        interval_ms: Option<u64>,
        vm: Option<String>,
        idle_watts: Option<f64>,
        guest: bool,
    }
    let Body { tracer, out, interval_ms, vm, idle_watts, guest } =
        if call.body.is_empty() { Body::default() } else { call.parse()? };
    let usual = Energy::default();
    let interval = interval_ms.map_or(usual.interval, Duration::from_millis);
    let energy = Energy {
        tracer: tracer.unwrap_or(usual.tracer),
        out,
        interval,
        vm,
        idle_watts,
        tells_guest: guest,
    };
    energy.validate().map_err(bad_request)?;

    let machine = call.machine()?;
    if machine.meter.is_some() {
        return conflict("energy is being measured already", "vm.energy-stop first");
    }
    Ok(describe(machine.start_meter(&energy)?))
}

pub fn stop_meter(call: &mut Call) -> Answer {
    call.machine()?.stop_meter()?.map_or_else(no_meter, |meter| Ok(describe(&meter)))
}

pub fn read_meter(call: &mut Call) -> Answer {
    match &call.machine()?.meter {
        Some(Meter { failure: Some(error), .. }) => {
            Err(Response::failure(Status::InternalServerError, error))
        }
        Some(meter) => Ok(describe(meter)),
        None => no_meter(),
    }
}
