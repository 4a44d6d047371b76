//! The routes of profiles.

use serde::Deserialize;
use serde_json::json;
use vm_profile::format::Source;

use super::http::{Response, Status};
use super::routes::{Answer, Call, bad_request, done};
use crate::{Delegation, Profile, snapshot};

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
