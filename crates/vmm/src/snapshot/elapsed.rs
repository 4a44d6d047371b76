//! How long a guest was saved for. Its clocks move on by as much, as they do while it is paused.

use std::time::{Duration, SystemTime};

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

/// `MSR_KVM_WALL_CLOCK_NEW`, which holds the address of a `pvclock_wall_clock`.
pub const WALL_CLOCK_MSR: u32 = 0x4b56_4d00;

/// The clocks of two hosts may differ by this much without a remark.
const TOLERANCE: Duration = Duration::from_secs(1);

/// Version 1 does not say when it was saved, but KVM has told its guest the time at which kvmclock
/// was zero.
pub fn time_by_kvmclock(memory: &GuestMemoryMmap, address: u64, clock: u64) -> Option<SystemTime> {
    let [_version, seconds, nanoseconds]: [u32; 3] = memory.read_obj(GuestAddress(address)).ok()?;
    let epoch = Duration::new(seconds.into(), nanoseconds) + Duration::from_nanos(clock);
    (address != 0 && seconds != 0).then(|| SystemTime::UNIX_EPOCH + epoch)
}

/// If the time cannot be told, gives the reason for the user.
pub fn since(saved_at: Option<SystemTime>) -> Result<Duration, String> {
    const UNKNOWN: &str = "the guest's clock goes on from the time of the snapshot, which does not say when that was; set it in the guest";
    saved_at.ok_or(UNKNOWN)?.elapsed().or_else(|ahead| match ahead.duration() {
        ahead if ahead <= TOLERANCE => Ok(Duration::ZERO),
        ahead => Err(format!(
            "the guest's clock is {} s ahead of this host's, and cannot be turned back; set it in the guest",
            ahead.as_secs()
        )),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_that_is_unknown_or_in_the_future_is_told_of() {
        let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
        assert!(since(Some(now - hour)).unwrap() >= hour);
        assert!(since(Some(now + hour)).unwrap_err().contains("ahead"));
        assert!(since(None).unwrap_err().contains("does not say"));
    }
}
