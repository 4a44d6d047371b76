//! Shares measured energy among those who ran, exactly. It reads no clock and no counter itself.
//!
//! Time is cut into slots. In each, a package's energy first covers its idle baseline, and the rest
//! is shared by cycles. What no run claims is the host's. A consumer is any ordered key, so one
//! accountant can serve the processes of several VMs.
//!
//! ```
//! use energy_shares::{Accountant, CpuUse, Measurement, Run};
//!
//! // One CPU, in package 0, which idles at 1 µJ a tick.
//! let mut accountant = Accountant::new(vec![0], 0);
//! accountant.set_baseline(0, 1, 1);
//! accountant.measure(&Measurement::new(1000, vec![5000], vec![CpuUse::by_time(800)]));
//! accountant.add_run(Run::new(Some(("web", "nginx")), 0, 100..700, 600));
//!
//! let slot = accountant.settle(1000).unwrap();
//! assert_eq!((slot.idle, slot.consumers[&("web", "nginx")], slot.host), (1000, 3000, 1000));
//! ```

#![forbid(unsafe_code)]

mod accountant;
mod inputs;
mod slot;

pub use accountant::Accountant;
pub use inputs::{CpuUse, Measurement, Run, WrappingCounter};
pub use slot::Slot;

/// `value × numerator ÷ denominator`, rounded down, and zero for a zero denominator.
fn scale(value: u64, numerator: u64, denominator: u64) -> u64 {
    let scaled = (u128::from(value) * u128::from(numerator)).checked_div(denominator.into());
    scaled.unwrap_or(0).try_into().unwrap_or(u64::MAX)
}
