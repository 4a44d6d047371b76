//! Starts the threads that serve a guest.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use nix::unistd::{Pid, gettid};

use crate::devices::Devices;
use crate::ending::{Ending, Finish, Stop};
use crate::error::{Context, Error, Result};
use crate::seccomp::Filter;

/// Returns the thread's ID too. If the body returns a stop, fails or panics, that ends the VM.
pub fn spawn(
    name: String,
    finish: &Arc<Finish>,
    body: impl FnOnce(&Finish) -> Result<Option<Stop>> + Send + 'static,
) -> Result<(JoinHandle<()>, Pid)> {
    let (finish, (introduce, introduction)) = (finish.clone(), mpsc::channel());
    let bug = Error::new(format!("the thread {name} panicked")).try_this("report this as a bug");
    let guarded = move || {
        let _ = introduce.send(gettid());
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&finish))).unwrap_or(Err(bug));
        if let Some(stop) = outcome.unwrap_or_else(|error| Some(Stop::Failed(error))) {
            finish.reach(stop);
        }
    };
    let handle = thread::Builder::new().name(name).spawn(guarded).cannot("start a thread")?;
    Ok((handle, introduction.recv().cannot("start a thread")?))
}

/// A thread for each virtio device. Dropping this stops them.
pub struct DeviceThreads {
    handles: Vec<(JoinHandle<()>, Pid)>,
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

    /// Their names and IDs.
    pub fn list(&self) -> impl Iterator<Item = (String, Pid)> {
        self.devices
            .virtio
            .iter()
            .zip(&self.handles)
            .map(|(slot, (_, id))| (slot.name.clone(), *id))
    }
}

impl Drop for DeviceThreads {
    fn drop(&mut self) {
        self.finish.reach(Stop::Ended(Ending::Quit));
        self.devices.virtio.iter().for_each(|slot| slot.wake());
        for (handle, _) in self.handles.drain(..) {
            let _ = handle.join();
        }
    }
}
