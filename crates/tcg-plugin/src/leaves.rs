//! The leaves of CPUID that the plugin answers in QEMU's place.

use crate::pmu;
use crate::protocol::Settings;

const PMU: u32 = 0xa;
const TSC_RATIO: u32 = 0x15;
const FREQUENCIES: u32 = 0x16;

/// Linux takes the crystal's rate for that of the local APIC's timer, which in QEMU is 1 GHz.
const CRYSTAL_KHZ: u32 = 1_000_000;

/// The numerator and the denominator that come nearest to the TSC's rate over the crystal's.
fn tsc_ratio(tsc_khz: u32) -> (u32, u32) {
    // Linux multiplies the crystal's rate by the numerator in 32 bits.
    let ratios = (1..=u32::MAX / CRYSTAL_KHZ).map(|numerator| {
        let product = numerator * CRYSTAL_KHZ;
        (numerator, (product / tsc_khz + u32::from(product % tsc_khz > tsc_khz / 2)).max(1))
    });
    let error = |&(above, below): &(u32, u32)| (above * CRYSTAL_KHZ / below).abs_diff(tsc_khz);
    ratios.min_by_key(error).expect("there are ratios")
}

/// EAX, EBX, ECX and EDX. With the two leaves of rates, Linux needs no other timer to calibrate by.
pub fn leaf(function: u32, settings: &Settings) -> Option<[u32; 4]> {
    match function {
        PMU if settings.has_pmu => Some(pmu::CPUID_LEAF),
        TSC_RATIO => {
            let (numerator, denominator) = tsc_ratio(settings.tsc_khz);
            Some([denominator, numerator, CRYSTAL_KHZ * 1000, 0])
        }
        FREQUENCIES => Some([settings.tsc_khz / 1000, settings.tsc_khz / 1000, 0, 0]),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn linux_arrives_at_the_tscs_rate() {
        for tsc_khz in [800_013, 2_394_454, 2_445_432, 3_000_000, 5_699_311] {
            let [eax, ebx, ecx, _] =
                leaf(TSC_RATIO, &Settings { tsc_khz, ..Settings::default() }).unwrap();
            // Of all rates, those beside a small fraction fare worst, with one part in 8,000.
            assert!((ecx / 1000 * ebx / eax).abs_diff(tsc_khz) <= tsc_khz / 8000, "{tsc_khz}");
        }
    }
}
