//! Which events a guest may count.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// KVM's limit on a filter's length.
pub(crate) const MAX_EVENTS: usize = 300;

const INSTRUCTIONS: u16 = 0x00c0;
const CYCLES: u16 = 0x003c;
const REFERENCE_CYCLES: u16 = 0x013c;
/// How Linux spells the third fixed counter's event, which KVM also takes in a general counter.
const FIXED_REFERENCE_CYCLES: u16 = 0x0300;

/// Perf's names for Intel's architectural events.
const NAMES: [(&str, u16); 11] = [
    ("cycles", CYCLES),
    ("cpu-cycles", CYCLES),
    ("instructions", INSTRUCTIONS),
    ("ref-cycles", REFERENCE_CYCLES),
    ("bus-cycles", REFERENCE_CYCLES),
    ("cache-references", 0x4f2e),
    ("cache-misses", 0x412e),
    ("branches", 0x00c4),
    ("branch-instructions", 0x00c4),
    ("branch-misses", 0x00c5),
    ("slots", 0x01a4),
];

/// The events that the fixed counters count, in their order.
const FIXED_COUNTERS: [u16; 3] = [INSTRUCTIONS, CYCLES, REFERENCE_CYCLES];

/// Why there is no such filter.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FilterError {
    /// The word is neither a name nor a code.
    #[error("{0:?} is not an event: use a raw code such as r01c4, or one of {names}", names = NAMES.map(|(name, _)| name).join(", "))]
    UnknownEvent(String),
    /// The list is longer than KVM takes.
    #[error("a filter holds at most {MAX_EVENTS} events")]
    TooLong,
}

/// An event: its unit mask and its event select, as `umask << 8 | event`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Event(u16);

impl FromStr for Event {
    type Err = FilterError;

    /// Parses one of perf's names for an architectural event, or a code as `r01c4` or `0x1c4`.
    fn from_str(word: &str) -> Result<Self, FilterError> {
        let named =
            NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|&(_, code)| code);
        let raw = || {
            u16::from_str_radix(word.strip_prefix('r').or_else(|| word.strip_prefix("0x"))?, 16)
                .ok()
        };
        match named.or_else(raw) {
            Some(FIXED_REFERENCE_CYCLES) => Ok(Self(REFERENCE_CYCLES)),
            Some(code) => Ok(Self(code)),
            None => Err(FilterError::UnknownEvent(word.to_owned())),
        }
    }
}

/// The events that a guest may count. A counter that is set to any other counts nothing, and its
/// selector still reads back as the guest wrote it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventFilter {
    allows: bool,
    events: BTreeSet<Event>,
}

/// A filter in the terms of `KVM_SET_PMU_EVENT_FILTER`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct KvmFilter {
    pub allows: bool,
    pub codes: Vec<u16>,
    pub fixed_counters: u32,
}

impl EventFilter {
    /// Allows the events in `allow`, or all if that is `None`, except for those in `deny`.
    pub fn new(allow: Option<&[Event]>, deny: &[Event]) -> Result<Self, FilterError> {
        let events = match allow {
            Some(allow) => allow.iter().filter(|event| !deny.contains(event)).copied().collect(),
            None => deny.iter().copied().collect(),
        };
        let filter = Self { allows: allow.is_some(), events };
        if filter.for_kvm().codes.len() > MAX_EVENTS {
            Err(FilterError::TooLong)
        } else {
            Ok(filter)
        }
    }

    /// An event is listed in each form in which a guest can count it.
    pub(crate) fn for_kvm(&self) -> KvmFilter {
        let listed = |code| self.events.contains(&Event(code));
        let alias = listed(REFERENCE_CYCLES).then_some(FIXED_REFERENCE_CYCLES);
        KvmFilter {
            allows: self.allows,
            codes: self.events.iter().map(|event| event.0).chain(alias).collect(),
            fixed_counters: (0..)
                .zip(FIXED_COUNTERS)
                .map(|(bit, code)| u32::from(listed(code)) << bit)
                .sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(words: &[&str]) -> Vec<Event> {
        words.iter().map(|word| word.parse().unwrap()).collect()
    }

    #[test]
    fn denying_an_event_covers_its_fixed_counter_and_its_alias() {
        let filter = EventFilter::new(None, &events(&["r00c0", "r0300"])).unwrap().for_kvm();
        assert_eq!(
            filter,
            KvmFilter { allows: false, codes: vec![0xc0, 0x13c, 0x300], fixed_counters: 0b101 }
        );
    }

    #[test]
    fn deny_wins_over_allow() {
        let filter = EventFilter::new(Some(&events(&["cycles", "branches"])), &events(&["0xc4"]));
        assert_eq!(
            filter.unwrap().for_kvm(),
            KvmFilter { allows: true, codes: vec![0x3c], fixed_counters: 0b010 }
        );
    }

    #[test]
    fn list_longer_than_kvms_is_refused_and_not_cut() {
        let many: Vec<_> = (0..=300).map(Event).collect();
        assert_eq!(EventFilter::new(None, &many), Err(FilterError::TooLong));
        assert!(EventFilter::new(None, &many[1..]).is_ok());
    }
}
