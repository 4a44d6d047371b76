//! Chooses a mode. Nothing here touches the host, so a test can give it any.

use crate::feature::ShimFeatures;
use crate::{
    Error, Feature, HostPmu, Mode, Owner, Provider, Refusal, Request, Scope, Upstream, Vendor, abi,
};

/// A mode that the host can give, to be [enabled](Self::enable) on a VM.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) mode: Mode,
    pub(crate) scope: Scope,
    /// Whether the guest has the CPU model's own LBR, which KVM knows of.
    pub(crate) lbr: bool,
    pub(crate) features: ShimFeatures,
    pub(crate) host: HostPmu,
    notice: Option<String>,
}

impl Plan {
    /// The mode.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// One line that the user must see, when the mode is not simply the one that they named, or has a
    /// flaw on this host.
    pub fn notice(&self) -> Option<&str> {
        self.notice.as_deref()
    }

    /// Chooses whose work is counted. The scope lasts as long as the VM, and domain scope needs
    /// `CAP_SYS_RAWIO`.
    pub fn with_scope(self, scope: Scope) -> Result<Self, Error> {
        if scope == Scope::Domain && !self.mode.keeps_registers_loaded() {
            let is_beyond = self.host.relies_on_upstream();
            let refusal = if is_beyond { self.host.beyond_upstream } else { Refusal::DomainScope };
            return Err(self.lacks("domain scope", refusal));
        }
        if scope == Scope::Domain && self.has(Feature::Pebs) {
            return Err(self.lacks("domain scope", Refusal::PebsInDomainScope));
        }
        Ok(Self { scope, ..self })
    }

    /// Gives the guest the last branch records. Its CPUID must show the host's CPU model.
    pub fn with_lbr(self) -> Result<Self, Error> {
        self.with(Feature::Lbr)
    }

    /// Whether the guest is to have a feature.
    pub fn has(&self, feature: Feature) -> bool {
        self.features.has(feature) || feature == Feature::Lbr && self.lbr
    }

    /// Gives the guest a feature for as long as the VM lasts. Its CPUID must show the host's CPU
    /// model and all of KVM's counters.
    pub fn with(self, feature: Feature) -> Result<Self, Error> {
        let plan = self.keeping(feature)?;
        if plan.mode == Mode::Emulated && plan.features.has(feature) {
            return Err(plan.lacks(feature.description(), Refusal::NeedsPassthrough));
        }
        Ok(plan)
    }

    /// Likewise, if the host can give it safely. A CPU model's own LBR is left out, as it would keep
    /// the VM from changing to emulation.
    #[must_use]
    pub fn with_available(self, feature: Feature) -> Self {
        self.clone().with(feature).ok().filter(|plan| plan.lbr == self.lbr).unwrap_or(self)
    }

    /// As [`with`](Self::with), for a guest that has had the feature before, as in a snapshot. Under
    /// emulation it can then keep the feature's registers, which stand still.
    pub fn keeping(self, feature: Feature) -> Result<Self, Error> {
        let refusal = match self.mode {
            Mode::Off => Some(Refusal::PmuIsOff),
            Mode::Mediated if self.host.relies_on_upstream() => Some(self.host.beyond_upstream),
            _ if feature == Feature::Pebs && self.scope == Scope::Domain => {
                Some(Refusal::PebsInDomainScope)
            }
            _ => self.host.refusal_of_feature(feature),
        };
        match refusal {
            Some(refusal) => Err(self.lacks(feature.description(), refusal)),
            None if feature == Feature::Lbr && self.host.lbr_format != 0 => {
                Ok(Self { lbr: true, ..self })
            }
            None => Ok(Self { features: self.features.and(feature), ..self }),
        }
    }

    fn lacks(&self, feature: &'static str, refusal: Refusal) -> Error {
        Error::Unavailable { feature, mode: self.mode, refusal }
    }
}

impl HostPmu {
    /// Why the host cannot give a mode now, or `None` if it can. Of several reasons it gives the
    /// one that is hardest to cure, so that nobody installs a shim for a CPU that cannot use it.
    pub fn refusal(&self, mode: Mode) -> Option<Refusal> {
        match mode {
            Mode::Off => None,
            Mode::Software => Some(Refusal::NeedsTranslator),
            Mode::Emulated if self.cpu.hybrid => Some(Refusal::HybridCpu),
            _ if self.cpu.hybrid => self.refusal_of_hybrid().or_else(|| self.refusal_by_shim(mode)),
            Mode::Emulated if !self.kvm_has_pmu => Some(Refusal::NoPmu),
            Mode::Emulated if self.upstream == Upstream::On => {
                Some(Refusal::UpstreamIsOn(self.cpu.vendor))
            }
            Mode::Emulated => (self.owner == Owner::Guests).then_some(Refusal::HeldByGuests),
            _ if self.relies_on_upstream() => self.refusal_by_upstream(mode),
            _ => self.refusal_by_shim(mode),
        }
    }

    fn refusal_by_upstream(&self, mode: Mode) -> Option<Refusal> {
        match self.owner {
            _ if !self.kvm_has_pmu => Some(Refusal::NoPmu),
            _ if self.unfit_for_upstream.is_some() => self.unfit_for_upstream,
            _ if mode != Mode::Mediated => Some(self.beyond_upstream),
            _ if self.upstream == Upstream::Off => Some(Refusal::UpstreamIsOff(self.cpu.vendor)),
            Owner::NmiWatchdog => Some(Refusal::HeldByWatchdog),
            Owner::HostPerf => Some(Refusal::UpstreamIsBusy),
            _ => None,
        }
    }

    fn refusal_by_shim(&self, mode: Mode) -> Option<Refusal> {
        let (version, is_amd) = (self.cpu.perfmon_version, self.cpu.vendor == Vendor::Amd);
        match &self.shim {
            _ if self.cpu.vendor == Vendor::Other => Some(Refusal::NotIntel),
            _ if !self.kvm_has_pmu && !self.cpu.hybrid => Some(Refusal::NoPmu),
            None if is_amd && !self.cpu.is_zen => Some(Refusal::NotZen),
            None if !is_amd && !(4..=5).contains(&version) => {
                Some(Refusal::PerfmonVersion(version))
            }
            None => Some(Refusal::NoShim),
            Some(shim) => abi::decode_refusal(shim.refusals[abi::mode_index(mode)], version).or(
                match self.owner {
                    Owner::NmiWatchdog => Some(Refusal::HeldByWatchdog),
                    Owner::HostPerf => Some(Refusal::HeldByHostPerf),
                    _ => None,
                },
            ),
        }
    }

    fn caveat(&self, mode: Mode) -> Option<String> {
        (self.provider(mode) == Some(Provider::Upstream) && self.upstream_spoils_a_counter).then(|| {
            "the guest's fourth counter can be wrong, as this CPU's microcode uses it for TSX: update that".into()
        })
    }

    /// Answers a request with a plan, or with the reason that there is none.
    pub fn plan(&self, request: Request) -> Result<Plan, Error> {
        let is_upstreams = self.relies_on_upstream();
        let (best, fallbacks): (Mode, &[Mode]) = match request {
            // Programs that ask for KVM's own PMU by this name must go on getting it.
            Request::Exactly(Mode::Emulated) if self.upstream == Upstream::On => {
                (Mode::Emulated, &[Mode::Mediated])
            }
            Request::Exactly(mode) => (mode, &[]),
            Request::Passthrough if is_upstreams => (Mode::Mediated, &[]),
            Request::Auto if is_upstreams => (Mode::Mediated, &[Mode::Emulated, Mode::Off]),
            Request::Passthrough => (Mode::Direct, &[Mode::Deferred]),
            Request::Auto => {
                (Mode::Direct, &[Mode::Deferred, Mode::Mediated, Mode::Emulated, Mode::Off])
            }
        };
        let plan = |mode, notice: Option<String>| Plan {
            mode,
            scope: Scope::Guest,
            lbr: false,
            features: ShimFeatures::default(),
            host: self.clone(),
            notice: notice
                .into_iter()
                .chain(self.caveat(mode))
                .reduce(|one, two| one + "; " + &two),
        };

        let Some(shortfall) = self.refusal(best) else {
            let notice = match request {
                Request::Exactly(_) => None,
                _ if is_upstreams => Some(format!("the PMU mode is {best}, by Linux's own vPMU")),
                _ => (request == Request::Auto).then(|| format!("the PMU mode is {best}")),
            };
            return Ok(plan(best, notice));
        };
        let mut error = Error::Refused { mode: best, refusal: shortfall };
        for &mode in fallbacks {
            match self.refusal(mode) {
                None => {
                    return Ok(plan(
                        mode,
                        Some(format!("the PMU mode is {mode}, not {best}: {shortfall}")),
                    ));
                }
                Some(refusal) => error = Error::Refused { mode, refusal },
            }
        }
        Err(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CoreKind, Cpu, Shim};

    fn skylake() -> HostPmu {
        let model = "test".into();
        HostPmu {
            cpu: Cpu {
                vendor: Vendor::Intel,
                model,
                hybrid: false,
                perfmon_version: 4,
                perfmon_v2: false,
                general_counters: 4,
                fixed_counters: 3,
                is_zen: false,
            },
            kvm_has_pmu: true,
            shim: Some(Shim { abi_version: 1, vms: 0, refusals: [abi::KVM_VPMU_ACCEPTED; 8] }),
            owner: Owner::Nobody,
            lbr_format: 5,
            core_kinds: Vec::new(),
            core_type: 0,
            cores: vec![abi::Core::default()],
            perfmon_leaf: [0; 4],
            pebs_format: 0,
            lbr_leaf: [0; 4],
            can_disable_pmu: true,
            upstream: Upstream::Absent,
            unfit_for_upstream: None,
            beyond_upstream: Refusal::BeyondUpstream,
            upstream_spoils_a_counter: false,
        }
    }

    fn changed(change: impl FnOnce(&mut HostPmu)) -> HostPmu {
        let mut host = skylake();
        change(&mut host);
        host
    }

    fn without_shim(change: impl FnOnce(&mut Cpu)) -> HostPmu {
        changed(|host| {
            host.shim = None;
            change(&mut host.cpu);
        })
    }

    fn capped_at_deferred() -> HostPmu {
        let direct = abi::mode_index(Mode::Direct);
        changed(|host| {
            host.shim.as_mut().unwrap().refusals[direct] = abi::KVM_VPMU_REFUSED_NOT_PERMITTED
        })
    }

    fn refusal(host: &HostPmu, request: Request) -> Refusal {
        match host.plan(request) {
            Err(Error::Refused { refusal, .. }) => refusal,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn passthrough_is_direct_and_silent_where_that_is_permitted() {
        let plan = skylake().plan(Request::Passthrough).unwrap();
        assert_eq!((plan.mode(), plan.notice()), (Mode::Direct, None));
    }

    #[test]
    fn passthrough_settles_for_deferred_with_a_notice_but_a_named_mode_does_not() {
        let plan = capped_at_deferred().plan(Request::Passthrough).unwrap();
        assert_eq!(plan.mode(), Mode::Deferred);
        assert!(plan.notice().unwrap().contains("vpmu_max_mode"));
        assert_eq!(
            refusal(&capped_at_deferred(), Request::Exactly(Mode::Direct)),
            Refusal::NotPermitted
        );
    }

    #[test]
    fn passthrough_never_becomes_emulation_and_names_the_deepest_cause() {
        for (host, expected) in [
            (without_shim(|_| ()), Refusal::NoShim),
            (without_shim(|cpu| cpu.vendor = Vendor::Other), Refusal::NotIntel),
            (without_shim(|cpu| cpu.vendor = Vendor::Amd), Refusal::NotZen),
            (HostPmu { shim: None, ..zen(false) }, Refusal::NoShim),
            (alder_lake(), Refusal::HybridCpu),
            (alder_lake().on_cpus(&[3, 4]), Refusal::HybridCpu),
            (HostPmu { shim: None, upstream: Upstream::Off, ..alder_lake() }, Refusal::NoShim),
            (HostPmu { cores: Vec::new(), ..alder_lake() }.on_cpus(&[4]), Refusal::OldShim),
            (without_shim(|cpu| cpu.perfmon_version = 3), Refusal::PerfmonVersion(3)),
            (without_shim(|cpu| cpu.perfmon_version = 6), Refusal::PerfmonVersion(6)),
            (changed(|host| host.kvm_has_pmu = false), Refusal::NoPmu),
            (changed(|host| host.owner = Owner::NmiWatchdog), Refusal::HeldByWatchdog),
            (HostPmu { owner: Owner::HostPerf, ..capped_at_deferred() }, Refusal::HeldByHostPerf),
            (changed(|host| host.shim.as_mut().unwrap().refusals = [99; 8]), Refusal::Unknown(99)),
        ] {
            assert_eq!(refusal(&host, Request::Passthrough), expected);
        }
    }

    #[test]
    fn auto_takes_the_best_and_always_says_which() {
        for (host, expected) in [
            (skylake(), Mode::Direct),
            (capped_at_deferred(), Mode::Deferred),
            (without_shim(|_| ()), Mode::Emulated),
            (alder_lake(), Mode::Off),
            (alder_lake().on_cpus(&[4, 5]), Mode::Direct),
        ] {
            let plan = host.plan(Request::Auto).unwrap();
            assert_eq!(plan.mode(), expected);
            assert!(plan.notice().unwrap().starts_with(&format!("the PMU mode is {expected}")));
        }
    }

    #[test]
    fn lbr_and_domain_scope_are_refused_where_the_host_or_the_mode_lacks_them() {
        let plan = |host: &HostPmu, mode| host.plan(Request::Exactly(mode)).unwrap();
        let refusal = |plan: Result<Plan, Error>| match plan {
            Err(Error::Unavailable { refusal, .. }) => Some(refusal),
            other => other.map(|_| None).unwrap(),
        };
        let without_lbr = changed(|host| host.lbr_format = 0);
        assert_eq!(refusal(plan(&skylake(), Mode::Emulated).with_lbr()), None);
        assert_eq!(refusal(plan(&skylake(), Mode::Off).with_lbr()), Some(Refusal::PmuIsOff));
        assert_eq!(refusal(plan(&without_lbr, Mode::Direct).with_lbr()), Some(Refusal::NoLbr));
        let in_domain = |mode| refusal(plan(&skylake(), mode).with_scope(Scope::Domain));
        assert_eq!(in_domain(Mode::Deferred), None);
        assert_eq!(in_domain(Mode::Mediated), Some(Refusal::DomainScope));
    }

    fn alder_lake() -> HostPmu {
        let kinds = [("performance", "0-3", 0x40, 8), ("efficient", "4-7", 0x20, 6)];
        let mut host = HostPmu { kvm_has_pmu: false, ..sapphire_rapids() };
        host.cpu.hybrid = true;
        (host.core_kinds, host.cores) = (kinds.into_iter())
            .map(|(name, cpus, core_type, nr_gp_counters)| {
                let core = abi::Core { core_type, nr_gp_counters, ..Default::default() };
                (CoreKind { name, cpus: cpus.into(), core_type }, core)
            })
            .unzip();
        host
    }

    fn zen(perfmon_v2: bool) -> HostPmu {
        changed(|host| {
            (host.cpu.vendor, host.cpu.is_zen, host.cpu.perfmon_v2) =
                (Vendor::Amd, true, perfmon_v2);
            (host.cpu.perfmon_version, host.lbr_format) = (0, 0);
            host.cores[0].features = abi::KVM_VPMU_FEATURE_ARCH_LBR * u32::from(perfmon_v2);
        })
    }

    #[test]
    fn zen_has_direct_delivery_and_from_zen_4_on_branch_records_but_no_other_feature() {
        for (host, of_lbr) in [(zen(false), Some(Refusal::NoPerfMonV2)), (zen(true), None)] {
            assert_eq!(host.plan(Request::Passthrough).unwrap().mode(), Mode::Direct);
            assert_eq!(host.refusal_of_feature(Feature::Lbr), of_lbr);
            let of_pebs = host.refusal_of_feature(Feature::Pebs);
            assert_eq!(of_pebs, Some(Refusal::OnlyOnIntel(Feature::Pebs)));
        }
    }

    fn sapphire_rapids() -> HostPmu {
        changed(|host| {
            (host.cpu.perfmon_version, host.lbr_format) = (5, 0);
            host.cores[0].features = 0xf;
        })
    }

    #[test]
    fn feature_that_is_asked_for_is_given_or_refused_with_the_deepest_cause() {
        let old_shim = HostPmu { cores: Vec::new(), ..sapphire_rapids() };
        let no_shim = HostPmu { shim: None, ..old_shim.clone() };
        for (host, mode, expected) in [
            (sapphire_rapids(), Mode::Mediated, None),
            (sapphire_rapids(), Mode::Emulated, Some(Refusal::NeedsPassthrough)),
            (sapphire_rapids(), Mode::Off, Some(Refusal::PmuIsOff)),
            (skylake(), Mode::Direct, Some(Refusal::CpuLacks(Feature::Pebs))),
            (without_shim(|_| ()), Mode::Emulated, Some(Refusal::CpuLacks(Feature::Pebs))),
            (old_shim, Mode::Direct, Some(Refusal::OldShim)),
            (no_shim, Mode::Emulated, Some(Refusal::NoShim)),
        ] {
            let refusal = match host.plan(Request::Exactly(mode)).unwrap().with(Feature::Pebs) {
                Err(Error::Unavailable { refusal, .. }) => Some(refusal),
                other => other.map(|plan| assert!(plan.has(Feature::Pebs))).map(|()| None).unwrap(),
            };
            assert_eq!(refusal, expected);
        }
    }

    #[test]
    fn available_features_leave_out_a_models_own_lbr_and_pebs_in_domain_scope() {
        let given = |host: HostPmu, scope| {
            let plan = host.plan(Request::Passthrough).unwrap().with_scope(scope).unwrap();
            let plan = Feature::ALL.iter().copied().fold(plan, Plan::with_available);
            Vec::from_iter(Feature::ALL.iter().filter(|&&it| plan.has(it)).map(|it| it.name()))
        };
        assert_eq!(given(skylake(), Scope::Guest), [""; 0]);
        assert_eq!(given(sapphire_rapids(), Scope::Guest), ["lbr", "pebs", "topdown", "offcore"]);
        assert_eq!(given(sapphire_rapids(), Scope::Domain), ["lbr", "topdown", "offcore"]);

        let precise = sapphire_rapids().plan(Request::Passthrough).unwrap().with(Feature::Pebs);
        assert!(precise.unwrap().with_scope(Scope::Domain).is_err());
    }

    fn linux_7(upstream: Upstream, owner: Owner) -> HostPmu {
        HostPmu { shim: None, upstream, owner, ..skylake() }
    }

    #[test]
    fn upstreams_pmu_serves_any_cpu_that_kvm_takes_and_is_never_called_emulated() {
        for (vendor, perfmon_version) in [(Vendor::Intel, 4), (Vendor::Intel, 6), (Vendor::Amd, 0)]
        {
            let mut host = linux_7(Upstream::On, Owner::Unknown);
            (host.cpu.vendor, host.cpu.perfmon_version) = (vendor, perfmon_version);
            for request in
                ["passthrough", "auto", "mediated", "emulated"].map(|name| name.parse().unwrap())
            {
                assert_eq!(host.plan(request).unwrap().mode(), Mode::Mediated);
            }
            assert_eq!(host.provider(Mode::Mediated), Some(Provider::Upstream));
            assert_eq!(host.refusal(Mode::Emulated), Some(Refusal::UpstreamIsOn(vendor)));
            assert_eq!(host.refusal(Mode::Direct), Some(Refusal::BeyondUpstream));
        }
    }

    #[test]
    fn without_upstreams_pmu_the_deepest_cause_is_named_and_auto_takes_what_is_left() {
        let off = || linux_7(Upstream::Off, Owner::NmiWatchdog);
        let zen_3 = HostPmu { unfit_for_upstream: Some(Refusal::NoPerfMonV2), ..off() };
        for (host, cause, left) in [
            (off(), Refusal::UpstreamIsOff(Vendor::Intel), Mode::Emulated),
            (zen_3, Refusal::NoPerfMonV2, Mode::Emulated),
            (linux_7(Upstream::On, Owner::NmiWatchdog), Refusal::HeldByWatchdog, Mode::Off),
            (linux_7(Upstream::On, Owner::HostPerf), Refusal::UpstreamIsBusy, Mode::Off),
        ] {
            assert_eq!(refusal(&host, Request::Passthrough), cause);
            let plan = host.plan(Request::Auto).unwrap();
            assert_eq!(plan.mode(), left);
            assert!(plan.notice().unwrap().ends_with(&cause.to_string()));
        }
    }

    #[test]
    fn emulation_is_refused_while_guests_hold_the_pmu_as_it_would_count_nothing() {
        let host = changed(|host| host.owner = Owner::Guests);
        assert_eq!(refusal(&host, Request::Exactly(Mode::Emulated)), Refusal::HeldByGuests);
        assert_eq!(host.refusal(Mode::Direct), None);
    }
}
