//! Turns the 56 bits of a TSC packet, the host's or a guest's, into the host's full TSC.

use std::collections::BTreeMap;

const PACKET_BITS: u32 = 56;
const FRACTION_BITS: u32 = 48;
/// The number of VMCSs whose offsets are remembered. One that is forgotten is learnt again.
const LEARNT_CLOCKS: usize = 16;
/// About a day. A guest's TSC that is this far past the reference cannot pass for the host's.
const FAR_AHEAD: u64 = 1 << 48;

/// A guest's TSC is `(host × multiplier >> 48) + offset`, as the VMCS has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuestClock {
    /// The TSC offset. It wraps, so a guest that is behind the host has a huge one.
    pub offset: u64,
    /// The TSC multiplier, in 16.48 fixed point. Zero, which VMX refuses, is taken for one.
    pub multiplier: u64,
}

impl GuestClock {
    const HOST: Self = Self::with_offset(0);

    /// A clock that is not scaled.
    pub const fn with_offset(offset: u64) -> Self {
        Self { offset, multiplier: 1 << FRACTION_BITS }
    }

    /// The host TSC closest to `near` at which this clock shows `packet` in its low bits.
    fn to_host(self, packet: u64, near: u64) -> u64 {
        const WRAP: u128 = 1 << PACKET_BITS;
        let multiplier = if self.multiplier == 0 { Self::HOST.multiplier } else { self.multiplier };
        let scaled_near = (u128::from(near) * u128::from(multiplier)) >> FRACTION_BITS;
        let earliest = scaled_near.saturating_sub(WRAP / 2);
        let low_bits = u128::from(packet.wrapping_sub(self.offset));
        let scaled = earliest + low_bits.wrapping_sub(earliest) % WRAP;
        let host = scaled.saturating_mul(1 << FRACTION_BITS).div_ceil(multiplier.into());
        u64::try_from(host).unwrap_or(u64::MAX)
    }
}

/// What the packets before a TSC packet say of its time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expected {
    pub time: u64,
    /// How much later it can be, if tracing did not pause and there are packets to go by.
    pub tolerance: Option<u64>,
}

impl Expected {
    fn admits(self, time: u64) -> bool {
        match self.tolerance {
            Some(tolerance) => time.abs_diff(self.time) <= tolerance,
            None => time >= self.time,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct HostTime {
    /// The reference, or the last TSC packet if that came later.
    near: Option<u64>,
    given: BTreeMap<Option<u64>, GuestClock>,
    /// The most recently learnt first.
    learnt: [Option<(Option<u64>, GuestClock)>; LEARNT_CLOCKS],
}

impl HostTime {
    pub fn set_reference(&mut self, tsc: u64) {
        self.near = Some(tsc);
    }

    pub fn set_guest_clock(&mut self, vmcs: Option<u64>, clock: GuestClock) {
        self.given.insert(vmcs, clock);
    }

    pub fn of_host(&mut self, packet: u64) -> u64 {
        *self.near.insert(self.convert(GuestClock::HOST, packet))
    }

    pub fn of_guest(
        &mut self,
        packet: u64,
        vmcs: Option<u64>,
        expected: Option<Expected>,
    ) -> Option<u64> {
        if let Some(&clock) = self.given.get(&vmcs).or_else(|| self.given.get(&None)) {
            return Some(*self.near.insert(self.convert(clock, packet)));
        }
        let slot = self.learnt.iter().position(|slot| slot.is_some_and(|(key, _)| key == vmcs));
        let as_host = self.convert(GuestClock::HOST, packet);
        let time = match expected {
            Some(expected) => {
                let guess = match slot.and_then(|slot| self.learnt[slot]) {
                    Some((_, clock)) => Some(self.convert(clock, packet)),
                    // The guest may have no offset, but only a close estimate can confirm that.
                    None => expected.tolerance.and(Some(as_host)),
                };
                // A learnt offset goes stale if the clock is scaled or set, or the VMCS is reused.
                guess.filter(|&time| expected.admits(time)).unwrap_or(expected.time)
            }
            // The trace starts in a guest, whose clock has to stand in for the host's. Since time
            // never goes back, one that is ahead would stop it for good.
            None if self.near.is_some_and(|near| as_host.saturating_sub(near) > FAR_AHEAD) => {
                return None;
            }
            None => as_host,
        };
        self.learnt[..=slot.unwrap_or(LEARNT_CLOCKS - 1)].rotate_right(1);
        self.learnt[0] = Some((vmcs, GuestClock::with_offset(packet.wrapping_sub(time))));
        Some(time)
    }

    fn convert(&self, clock: GuestClock, packet: u64) -> u64 {
        clock.to_host(packet, self.near.unwrap_or(0))
    }
}
