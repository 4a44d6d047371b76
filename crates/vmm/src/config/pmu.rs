//! The guest's PMU, with the keys of `--pmu`.

use serde::{Deserialize, Serialize};
use vmm_error::{Error, Remedy, Result};
use vpmu_core::{Event, EventFilter, HostPmu, Mode, Plan, Request, Scope};

use super::values::Text;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PmuConfig {
    /// Once the VM has booted, this names the mode that it got.
    pub mode: Text<Request>,
    pub scope: Scope,
    pub lbr: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    allow: Option<Vec<Text<Event>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deny: Option<Vec<Text<Event>>>,
}

impl Default for PmuConfig {
    fn default() -> Self {
        Self {
            mode: Text(Request::Exactly(Mode::Off)),
            scope: Scope::Guest,
            lbr: false,
            allow: None,
            deny: None,
        }
    }
}

impl PmuConfig {
    pub fn is_off(&self) -> bool {
        self.mode.0 == Request::Exactly(Mode::Off)
    }

    pub fn set_filter(&mut self, filter: &EventFilter) {
        let events = Some(filter.events().map(Text).collect());
        (self.allow, self.deny) =
            if filter.is_allow_list() { (events, None) } else { (None, events) };
    }

    pub fn filter(&self) -> Result<Option<EventFilter>> {
        let [allow, deny] = [&self.allow, &self.deny]
            .map(|list| list.as_ref().map(|list| Vec::from_iter(list.iter().map(|event| event.0))));
        if allow.is_none() && deny.is_none() {
            return Ok(None);
        }
        let field = if allow.is_some() { "pmu.allow" } else { "pmu.deny" };
        if self.is_off() {
            return Err(Error::new("there are no events to filter, as the guest has no PMU")
                .try_this("add --pmu-passthrough, or a mode=")
                .in_field(field));
        }
        let filter = EventFilter::new(allow.as_deref(), &deny.unwrap_or_default());
        filter.map(Some).map_err(Error::caused_by).in_field(field)
    }

    pub fn plan(&self, host: &HostPmu) -> Result<Plan> {
        let plan = host.plan(self.mode.0).in_field("pmu.mode")?;
        let plan = plan.with_scope(self.scope).in_field("pmu.scope")?;
        if self.lbr { plan.with_lbr().in_field("pmu.lbr") } else { Ok(plan) }
    }
}
