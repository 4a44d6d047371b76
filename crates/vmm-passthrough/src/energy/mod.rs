//! Measures the energy of the guest's processes. All of it runs on the supervisor's thread.

mod cpus;
mod guest_port;
mod ledger;
mod meter;
mod names;
mod pt;
mod rapl;
mod tracer;

use std::time::Duration;

pub use self::guest_port::{EnergyPort, PORT, joules_of_this_guest};
pub use self::ledger::joules;
pub use self::meter::Meter;
pub use self::names::Names;
use crate::Energy;
use crate::error::{Error, Result};
use crate::machine::Machine;

impl Energy {
    pub(crate) fn validate(&self) -> Result<()> {
        if !(Duration::from_millis(10)..=Duration::from_secs(3600)).contains(&self.interval) {
            return Err(Error::new(format!("energy cannot be logged every {:?}", self.interval))
                .try_this("an interval from 10ms to 3600s"));
        }
        if let Some(watts) = self.idle_watts.filter(|watts| !(0.0..=10_000.0).contains(watts)) {
            return Err(Error::new(format!("a package cannot idle at {watts} W"))
                .try_this("from 0 to 10000 watts"));
        }
        Ok(())
    }
}

impl Machine {
    /// Call it while no energy is being measured.
    pub fn start_meter(&mut self, energy: &Energy) -> Result<&Meter> {
        energy.validate()?;
        let mut meter = Meter::start(energy, self)?;
        // The best moment to find the baseline is before the guest runs.
        if self.is_paused() && energy.idle_watts.is_none() {
            meter.watch_one_slot()?;
        }
        self.change_listeners(|listeners| listeners.energy = Some(meter.names.clone()));
        Ok(self.meter.insert(meter))
    }

    /// For a VM that goes on. Returns the meter, with all settled.
    pub fn stop_meter(&mut self) -> Result<Option<Meter>> {
        let Some(mut meter) = self.meter.take() else { return Ok(None) };
        // Ends the turns that are going on. A vCPU that does not answer is not in the guest.
        let _ = self.vcpus.each(|_| Ok(()));
        self.change_listeners(|listeners| listeners.energy = None);
        meter.finish().map(|()| Some(meter))
    }
}
