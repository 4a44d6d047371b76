//! Users of `nmi-router`.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use nmi_router::{EntryFact, Fact, Facts, NmiFact, Route, Veto};

fn entry_fact_type(value: &EntryFact) {
    match value {
        EntryFact::PmiArmed
        | EntryFact::LvtpcInNmiMode
        | EntryFact::NmiPending
        | EntryFact::InSmm
        | EntryFact::Lint1Unmasked
        | EntryFact::Lint1Waived => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Eq + Send + Sync + Fact + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn veto_type(value: &Veto) {
    match value {
        Veto::PmiNotArmed
        | Veto::NotNmiMode
        | Veto::Lint1Unmasked
        | Veto::InSmm
        | Veto::NmiPending => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Copy + Ord + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

const _: &[Veto] = Veto::ALL;

fn veto_name(this: Veto) {
    let _: &'static str = Veto::name(this);
}

fn veto_direct(facts: Facts<EntryFact>) {
    let _: Option<Veto> = nmi_router::veto_direct(facts);
}

fn facts_none<F: Fact>() {
    let _: Facts<F> = Facts::none();
}

fn facts_with<F: Fact>(this: Facts<F>, fact: F) {
    let _: Facts<F> = Facts::with(this, fact);
}

fn facts_has<F: Fact>(this: Facts<F>, fact: F) {
    let _: bool = Facts::has(this, fact);
}

fn facts_combinations<F: Fact>() {
    let _ = Facts::<F>::combinations();
}

fn nmi_fact_type(value: &NmiFact) {
    match value {
        NmiFact::GuestArmedLvtpc
        | NmiFact::LvtpcMasked
        | NmiFact::ReplaySent
        | NmiFact::GuestJustLeft => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Eq + Send + Sync + Fact + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn route_type(value: &Route) {
    let Route { inject_pmi, claim, restore_lvtpc, .. } = value;
    let _: &bool = inject_pmi;
    let _: &bool = claim;
    let _: &bool = restore_lvtpc;
    fn is(_: &(impl Copy + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn route(facts: Facts<NmiFact>) {
    let _: Route = nmi_router::route(facts);
}

fn fact_trait<F: Fact>(fact: F) {
    let _: (&'static [F], usize) = (F::ALL, fact.bit());
}
