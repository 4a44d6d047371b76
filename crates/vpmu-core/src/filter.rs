//! Which events a guest may count.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::event_codes::{self, EventCodes};

/// KVM's limit on a filter's length.
pub(crate) const MAX_EVENTS: usize = 300;

/// Why there is no such filter.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FilterError {
    /// The word is neither a name nor a code.
    #[error("{0:?} is not an event: use a raw code such as r01c4, or one of {names}", names = event_codes::names())]
    UnknownEvent(String),
    /// The list is longer than KVM takes.
    #[error("a filter holds at most {MAX_EVENTS} events")]
    TooLong,
}

/// An event of this host's CPU: its unit mask and its event select, as `umask << 8 | event`. On AMD,
/// bits 11:8 of the event select are bits 35:32, as in perf's raw codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Event(u64);

impl Event {
    fn parse(word: &str, cpu: EventCodes) -> Result<Self, FilterError> {
        let raw = || {
            let digits = word.strip_prefix('r').or_else(|| word.strip_prefix("0x"))?;
            u64::from_str_radix(digits, 16).ok().filter(|&code| cpu.is_valid(code))
        };
        match (cpu.named(word).or_else(raw), cpu.alias()) {
            (Some(code), Some((usual, other))) if code == other => Ok(Self(usual)),
            (Some(code), _) => Ok(Self(code)),
            (None, _) => Err(FilterError::UnknownEvent(word.to_owned())),
        }
    }
}

impl fmt::Display for Event {
    /// Writes the raw code as perf does, such as `r01c4`.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "r{:04x}", self.0)
    }
}

impl FromStr for Event {
    type Err = FilterError;

    /// Parses one of perf's names for a hardware event, or a code as `r01c4` or `0x1c4`. A name gets
    /// the code that it has on this host's CPU, and covers nothing if the CPU lacks the event.
    fn from_str(word: &str) -> Result<Self, FilterError> {
        Self::parse(word, EventCodes::of_this_cpu())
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
    pub codes: Vec<u64>,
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
        if filter.for_kvm(EventCodes::of_this_cpu()).codes.len() > MAX_EVENTS {
            Err(FilterError::TooLong)
        } else {
            Ok(filter)
        }
    }

    /// Whether the guest may count only the [events](Self::events), or else all but those.
    pub fn is_allow_list(&self) -> bool {
        self.allows
    }

    /// The listed events that this host's CPU has a code for.
    pub fn events(&self) -> impl Iterator<Item = Event> {
        let cpu = EventCodes::of_this_cpu();
        self.events.iter().copied().filter(move |event| cpu.is_valid(event.0))
    }

    /// An event is listed in each form in which a guest can count it.
    pub(crate) fn for_kvm(&self, cpu: EventCodes) -> KvmFilter {
        let listed = |code| self.events.contains(&Event(code));
        let alias = cpu.alias().and_then(|(usual, other)| listed(usual).then_some(other));
        let codes = self.events.iter().map(|event| event.0).filter(|&code| cpu.is_valid(code));
        KvmFilter {
            allows: self.allows,
            codes: codes.chain(alias).collect(),
            fixed_counters: (0..)
                .zip(cpu.fixed_counters())
                .map(|(bit, &code)| u32::from(listed(code)) << bit)
                .sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use EventCodes::{AmdBeforeZen, Intel, Zen};

    use super::*;

    fn events(words: &[&str]) -> Vec<Event> {
        words.iter().map(|word| Event::parse(word, Intel).unwrap()).collect()
    }

    #[test]
    fn denying_an_event_covers_its_fixed_counter_and_its_alias() {
        let filter =
            EventFilter::new(None, &events(&["r00c0", "r0300", "slots"])).unwrap().for_kvm(Intel);
        assert_eq!(
            filter,
            KvmFilter {
                allows: false,
                codes: vec![0xc0, 0x13c, 0x1a4, 0x300],
                fixed_counters: 0b1101
            }
        );
    }

    #[test]
    fn deny_wins_over_allow() {
        let filter = EventFilter::new(Some(&events(&["cycles", "branches"])), &events(&["0xc4"]));
        assert_eq!(
            filter.unwrap().for_kvm(Intel),
            KvmFilter { allows: true, codes: vec![0x3c], fixed_counters: 0b010 }
        );
    }

    #[test]
    fn list_longer_than_kvms_is_refused_and_not_cut() {
        let many: Vec<_> = (0..=300).map(Event).collect();
        assert_eq!(EventFilter::new(None, &many), Err(FilterError::TooLong));
        assert!(EventFilter::new(None, &many[1..]).is_ok());
    }

    #[test]
    fn amd_gets_its_own_codes_and_no_fixed_counters() {
        let words =
            ["cycles", "branches", "cache-misses", "ref-cycles", "slots", "r0300", "r20000008f"];
        for (cpu, codes) in [
            (AmdBeforeZen, vec![0x76, 0xc2, 0x300, 0x77e, 0x2_0000_008f]),
            (Zen, vec![0x76, 0xc2, 0x300, 0x964, 0x1_0000_0120, 0x2_0000_008f]),
        ] {
            let denied = words.map(|word| Event::parse(word, cpu).unwrap());
            let filter = EventFilter::new(None, &denied).unwrap().for_kvm(cpu);
            assert_eq!(filter, KvmFilter { allows: false, codes, fixed_counters: 0 });
        }
    }

    #[test]
    fn code_with_bits_that_kvm_would_never_match_is_refused() {
        for (word, cpu) in
            [("r20000008f", Intel), ("r10000", Intel), ("r10000", Zen), ("r1000000000", Zen)]
        {
            assert_eq!(Event::parse(word, cpu), Err(FilterError::UnknownEvent(word.into())));
        }
    }

    #[test]
    fn filter_in_a_snapshot_of_version_1_reads_and_writes_unchanged() {
        let stored = r#"{"allows":true,"events":[60,16686]}"#;
        let filter = EventFilter::new(Some(&events(&["cycles", "cache-misses"])), &[]).unwrap();
        assert_eq!(serde_json::from_str::<EventFilter>(stored).unwrap(), filter);
        assert_eq!(serde_json::to_string(&filter).unwrap(), stored);
    }
}
