//! The kinds of core of a hybrid CPU.

use std::fs;

use serde::Serialize;

use crate::{Cpu, abi};

/// One kind of core of a hybrid CPU. A guest can have its PMU if all of its vCPUs stay on that kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CoreKind {
    /// `performance` or `efficient`.
    pub name: &'static str,
    /// Its online CPUs, as Linux lists them: `0-7,12`.
    pub cpus: String,
    /// Its type in CPUID leaf 0x1A.
    #[serde(skip)]
    pub(crate) core_type: u32,
}

impl CoreKind {
    /// The kinds that have a CPU online, from the fastest. A CPU that is not hybrid has none.
    pub fn all_of(cpu: &Cpu) -> Vec<Self> {
        let kinds = [
            ("performance", "cpu_core", abi::KVM_VPMU_CORE_PERFORMANCE),
            ("efficient", "cpu_atom", abi::KVM_VPMU_CORE_EFFICIENT),
        ];
        let read = |(name, pmu, core_type)| {
            let cpus = fs::read_to_string(format!("/sys/devices/{pmu}/cpus")).ok()?;
            Some(Self { name, cpus: cpus.trim().into(), core_type })
        };
        let kinds = kinds.into_iter().filter(|_| cpu.hybrid).filter_map(read);
        kinds.filter(|kind| !kind.cpus.is_empty()).collect()
    }

    /// Whether a CPU is of this kind.
    pub fn contains(&self, cpu: usize) -> bool {
        self.cpus.split(',').any(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            matches!((first.parse(), last.parse()), (Ok(first), Ok(last)) if (first..=last).contains(&cpu))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_has_ranges_and_single_cpus() {
        let kind = CoreKind { name: "efficient", cpus: "2-4,10".into(), core_type: 0 };
        assert_eq!(Vec::from_iter((0..20).filter(|&cpu| kind.contains(cpu))), [2, 3, 4, 10]);
    }
}
