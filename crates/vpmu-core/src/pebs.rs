//! Tells a guest of the PEBS that KVM or the shim has for it.

use std::io;
use std::os::fd::AsRawFd;

use x86::msr::{IA32_MISC_ENABLE, IA32_PERF_CAPABILITIES};

use crate::abi;

/// The bit in EDX of CPUID leaf 1, which KVM offers only where it can give PEBS.
pub const DEBUG_STORE: u32 = 1 << 21;
/// The field of `IA32_PERF_CAPABILITIES`.
const PEBS_FORMAT: u64 = 0xf << 8;
/// The bit of `IA32_MISC_ENABLE`. KVM sets it in every new vCPU, and leaves it to the VMM to clear.
const PEBS_UNAVAILABLE: u64 = 1 << 12;

/// Call it for a vCPU whose CPUID shows the debug store. The shim's format is one that only the guest reads.
pub fn announce(vcpu: &impl AsRawFd, shims_format: u32) -> io::Result<()> {
    let read = |number| abi::read_msr(vcpu, number).map(Option::unwrap_or_default);
    let before = read(IA32_MISC_ENABLE)?;
    let after = misc_enable(before, read(IA32_PERF_CAPABILITIES)? | u64::from(shims_format) << 8);
    if after == before || abi::write_msr(vcpu, IA32_MISC_ENABLE, after)? {
        return Ok(());
    }
    Err(io::Error::other(format!("KVM does not take {after:#x} for IA32_MISC_ENABLE")))
}

fn misc_enable(before: u64, perf_capabilities: u64) -> u64 {
    if perf_capabilities & PEBS_FORMAT == 0 { before } else { before & !PEBS_UNAVAILABLE }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pebs_is_announced_only_with_a_record_format_and_bts_never() {
        let (skylake, ice_lake_server) = (0x2005, 0x24c5);
        assert_eq!(misc_enable(0x1801, skylake), 0x1801);
        assert_eq!(misc_enable(0x1801, ice_lake_server), 0x0801);
    }
}
