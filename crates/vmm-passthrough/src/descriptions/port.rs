//! The VMM's end, served on the calling vCPU's thread.

use std::sync::{Arc, Mutex};

use guest_processes::host_time;
use vm_memory::GuestMemoryMmap;
use vm_profile::record::Recorder;

use super::{Audience, Reply, Request, SIGNATURE};
use crate::energy::Names;
use crate::link::Page;
use crate::lock;

#[derive(Default)]
pub struct Listeners {
    pub profile: Option<Arc<Recorder>>,
    pub energy: Option<Arc<Mutex<Names>>>,
}

pub struct DescriptionPort {
    memory: GuestMemoryMmap,
    listeners: Mutex<(Listeners, Option<Audience>)>,
}

impl DescriptionPort {
    pub fn new(memory: &GuestMemoryMmap) -> Self {
        Self { memory: memory.clone(), listeners: Mutex::default() }
    }

    pub fn change_listeners(&self, change: impl FnOnce(&mut Listeners)) {
        let (listeners, audience) = &mut *lock(&self.listeners);
        change(listeners);
        let wants_symbols = listeners.profile.is_some();
        // By the time, so that it differs from that of a VMM which the guest was saved in.
        *audience = (wants_symbols || listeners.energy.is_some())
            .then(|| Audience { id: host_time(), wants_symbols });
    }

    /// Nonsense is ignored, as at a port with no device.
    pub fn serve(&self, frame: u32) -> Option<()> {
        let page = Page::read(&self.memory, frame)?;
        let request: Request = page.request()?;
        let (listeners, audience) = &*lock(&self.listeners);
        for update in request.updates.into_iter().filter(|_| request.audience == *audience) {
            listeners.profile.as_ref().inspect(|profile| profile.add_from_guest(&update));
            listeners.energy.as_ref().inspect(|names| lock(names).hear(update));
        }
        page.reply(&Reply { signature: SIGNATURE, audience: *audience, host_time: host_time() })
    }
}
