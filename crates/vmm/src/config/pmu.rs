//! The guest's PMU, with the keys of `--pmu`.

use serde::{Deserialize, Serialize};
use vmm_error::{Error, Remedy, Result};
use vpmu_core::{Event, EventFilter, Feature, HostPmu, Mode, Plan, Request, Scope};

use super::values::Text;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PmuConfig {
    /// Once the VM has booted, this names the mode that it got.
    pub mode: Text<Request>,
    pub scope: Scope,
    /// A feature that is left out is decided at the boot, and these then name what the guest got.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lbr: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pebs: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topdown: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offcore: Option<bool>,
    /// The features are those that a guest has had, whatever its mode is now.
    #[serde(skip)]
    has_booted: bool,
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
            lbr: None,
            pebs: None,
            topdown: None,
            offcore: None,
            has_booted: false,
            allow: None,
            deny: None,
        }
    }
}

impl PmuConfig {
    pub fn is_off(&self) -> bool {
        self.mode.0 == Request::Exactly(Mode::Off)
    }

    /// In the order of [`Feature::ALL`].
    pub fn features(&self) -> [Option<bool>; 4] {
        [self.lbr, self.pebs, self.topdown, self.offcore]
    }

    pub fn set_features(&mut self, features: [Option<bool>; 4]) {
        [self.lbr, self.pebs, self.topdown, self.offcore] = features;
    }

    /// Records what the guest gets.
    pub fn settle(&mut self, plan: &Plan) {
        self.mode.0 = Request::Exactly(plan.mode());
        self.set_features(std::array::from_fn(|index| Some(plan.has(Feature::ALL[index]))));
        self.has_booted = true;
    }

    /// Takes this for a snapshot's, which lacks the features that came after its release.
    pub fn settle_as_saved(&mut self) {
        self.set_features(self.features().map(|feature| feature.or(Some(false))));
        self.has_booted = true;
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
        let wants_the_best = !matches!(self.mode.0, Request::Exactly(_));
        Feature::ALL.iter().zip(self.features()).try_fold(plan, |plan, (&feature, wanted)| {
            let is_default =
                wants_the_best || matches!(feature, Feature::TopDown | Feature::Offcore);
            let plan = match wanted {
                Some(true) if self.has_booted => plan.keeping(feature),
                Some(true) => plan.with(feature),
                None if is_default => Ok(plan.with_available(feature)),
                _ => Ok(plan),
            };
            plan.in_field(format!("pmu.{}", feature.name()))
        })
    }
}
