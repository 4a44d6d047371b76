//! The true dynamic energy of address spaces, which no real CPU reports.

use std::collections::BTreeMap;

use super::rapl::NANOJOULES_PER_TICK;

/// A process of the host or of a guest, as a CPU sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AddressSpace {
    ept_root: Option<u64>,
    page_table: u64,
}

impl AddressSpace {
    /// The host has no EPT pointer. The flags and the PCID in the low bits tell nothing apart.
    pub fn new(ept_pointer: Option<u64>, cr3: u64) -> Self {
        let page = |pointer: u64| pointer & !0xfff;
        Self { ept_root: ept_pointer.map(page), page_table: page(cr3) }
    }
}

/// The address space that one CPU is in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stay {
    space: AddressSpace,
    /// The CPU's executed ticks when it was last charged.
    since: u64,
}

/// The ticks executed in each address space that has an account.
#[derive(Debug)]
pub struct Ledger {
    ticks: BTreeMap<AddressSpace, u64>,
}

impl Ledger {
    /// A ledger with no account.
    pub const EMPTY: Self = Self { ticks: BTreeMap::new() };

    /// Charges a CPU's stay so far, which moves on to `next`. That may be the same space.
    pub fn charge(&mut self, stay: &mut Stay, next: AddressSpace, executed: u64) {
        if let Some(ticks) = self.ticks.get_mut(&stay.space) {
            *ticks += executed - stay.since;
        }
        *stay = Stay { space: next, since: executed };
    }

    /// Starts an account at zero. Every CPU must have been charged up to now.
    pub fn open(&mut self, space: AddressSpace) {
        self.ticks.insert(space, 0);
    }

    /// What has been charged to an account, or zero without one.
    pub fn nanojoules(&self, space: AddressSpace) -> u64 {
        self.ticks.get(&space).map_or(0, |ticks| ticks * NANOJOULES_PER_TICK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn same_cr3_is_another_account_in_each_vm_and_in_the_host() {
        let spaces = [None, Some(0x705e), Some(0x805e)].map(|vm| AddressSpace::new(vm, 0x1000));
        let (mut ledger, mut stay) = (Ledger::EMPTY, Stay::default());
        for (space, executed) in spaces.into_iter().zip([100, 101, 103]) {
            ledger.open(space);
            ledger.charge(&mut stay, space, executed);
        }
        ledger.charge(&mut stay, AddressSpace::default(), 107);
        assert_eq!(spaces.map(|space| ledger.nanojoules(space)), [10, 20, 40]);
        assert_eq!(ledger.nanojoules(AddressSpace::default()), 0);
    }

    #[test]
    fn account_sums_every_cpu_and_pcid_until_it_is_opened_again() {
        let space = AddressSpace::new(None, 0x1000);
        let mut ledger = Ledger::EMPTY;
        ledger.open(space);
        for pcid in [1, 0x802] {
            let mut stay = Stay::default();
            ledger.charge(&mut stay, AddressSpace::new(None, 0x1000 | pcid), 50);
            ledger.charge(&mut stay, space, 53);
        }
        assert_eq!(ledger.nanojoules(space), 60);
        ledger.open(space);
        assert_eq!(ledger.nanojoules(space), 0);
    }
}
