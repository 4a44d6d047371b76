//! Checks the routing rules against every interleaving of one CPU's events, on a model of each
//! vendor's machine.

mod svm;
mod vmx;

use nmi_router::{Fact, Facts};
use stateright::{Checker, HasDiscoveries, Model};

const VMS: [usize; 2] = [0, 1];
const MAX_OVERFLOWS: u8 = 3;
const MAX_HOST_NMIS: u8 = 2;

/// Whether each VM's mode is direct, or else deferred.
const PAIRS_OF_MODES: [[bool; 2]; 3] = [[true, true], [true, false], [false, false]];

fn facts<F: Fact>(observed: &[(F, bool)]) -> Facts<F> {
    observed
        .iter()
        .filter(|(_, holds)| *holds)
        .fold(Facts::none(), |facts, &(fact, _)| facts.with(fact))
}

/// Searches a model's states until it has these discoveries, or there are no more.
fn search<M>(machine: M, until: HasDiscoveries) -> impl Checker<M>
where
    M: Model + Send + Sync + 'static,
    M::State: Clone + PartialEq + std::hash::Hash + Send + Sync,
    M::Action: Clone + PartialEq,
{
    machine.checker().finish_when(until).spawn_bfs().join()
}
