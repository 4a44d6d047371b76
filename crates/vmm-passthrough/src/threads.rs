//! Starts the threads that serve a guest.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crate::devices::Devices;
use crate::ending::{Ending, Finish, Stop};
use crate::error::{Context, Error, Result};
use crate::seccomp::Filter;

/// If the body returns a stop, fails or panics, that ends the VM.
pub fn spawn(
    name: String,
    finish: &Arc<Finish>,
    body: impl FnOnce(&Finish) -> Result<Option<Stop>> + Send + 'static,
) -> Result<JoinHandle<()>> {
    let finish = finish.clone();
    let bug = Error::new(format!("the thread {name} panicked")).try_this("report this as a bug");
    let guarded = move || {
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&finish))).unwrap_or(Err(bug));
        if let Some(stop) = outcome.unwrap_or_else(|error| Some(Stop::Failed(error))) {
            finish.reach(stop);
        }
    };
    thread::Builder::new().name(name).spawn(guarded).cannot("start a thread")
}

/// A thread for each virtio device. Dropping this stops them.
pub struct DeviceThreads {
    handles: Vec<JoinHandle<()>>,
    devices: Arc<Devices>,
    finish: Arc<Finish>,
}

impl DeviceThreads {
    pub fn start(devices: &Arc<Devices>, finish: &Arc<Finish>, filter: &Filter) -> Result<Self> {
        let mut threads =
            Self { handles: Vec::new(), devices: devices.clone(), finish: finish.clone() };
        for (index, slot) in devices.virtio.iter().enumerate() {
            let (devices, filter) = (devices.clone(), filter.clone());
            threads.handles.push(spawn(slot.name.clone(), finish, move |finish| {
                filter.apply()?;
                devices.virtio[index].work(finish).map(|()| None)
            })?);
        }
        Ok(threads)
    }
}

impl Drop for DeviceThreads {
    fn drop(&mut self) {
        self.finish.reach(Stop::Ended(Ending::Quit));
        self.devices.virtio.iter().for_each(|slot| slot.wake());
        for handle in self.handles.drain(..) {
            let _ = handle.join();
        }
    }
}
