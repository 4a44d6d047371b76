//! The routes of profiles and of energy.

use std::path::PathBuf;
use std::time::Duration;

use observe::{Delegation, Energy, Meter, Profile, Tracer, joules};
use serde::Deserialize;
use serde_json::json;
use vmm_error::{Remedy, Result};

use super::http::Response;
use crate::config::{folder_of_url, parse_json};
use crate::lifecycle::Vmm;
use crate::supervisor::Supervisor;

pub fn start_profile(vmm: &mut Vmm, body: &[u8]) -> Result<Response> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        destination_url: String,
        period: Option<u64>,
        delegation: Option<Delegation>,
    }
    let Body { destination_url, period, delegation } = parse_json(body)?;
    let mut profile = Profile::new(folder_of_url(&destination_url).in_field("destination_url")?);
    (profile.period, profile.delegation) = (period.unwrap_or(profile.period), delegation);

    let runs_perf = vmm.runs_perf();
    let Supervisor { vm, observers, .. } = vmm.booted()?;
    let profiler = observers.start_profile(vm, &profile, runs_perf)?;
    Ok(json!({"source": profiler.source(), "delegation": profiler.delegation, "notice": profiler.notice}).into())
}

pub fn stop_profile(vmm: &mut Vmm, _: &[u8]) -> Result<Response> {
    let Supervisor { vm, observers, .. } = vmm.booted()?;
    observers.stop_profile(vm).map(Into::into)
}

fn describe(meter: &Meter) -> Response {
    Response::from(json!({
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

pub fn start_meter(vmm: &mut Vmm, body: &[u8]) -> Result<Response> {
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
    let body = if body.is_empty() { Body::default() } else { parse_json(body)? };
    let mut energy = Energy::default();
    energy.tracer = body.tracer.unwrap_or(energy.tracer);
    energy.interval = body.interval_ms.map_or(energy.interval, Duration::from_millis);
    (energy.out, energy.vm, energy.idle_watts, energy.tells_guest) =
        (body.out, body.vm, body.idle_watts, body.guest);

    let Supervisor { vm, observers, .. } = vmm.booted()?;
    observers.start_meter(vm, &energy).map(describe)
}

pub fn stop_meter(vmm: &mut Vmm, _: &[u8]) -> Result<Response> {
    let Supervisor { vm, observers, .. } = vmm.booted()?;
    Ok(describe(&observers.stop_meter(vm)?))
}

pub fn read_meter(vmm: &mut Vmm, _: &[u8]) -> Result<Response> {
    let meter = vmm.booted()?.observers.meter()?;
    Ok(meter.failure.as_ref().map_or_else(|| describe(meter), Response::from))
}
