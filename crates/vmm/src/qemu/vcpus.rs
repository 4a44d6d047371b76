//! For each of QEMU's vCPUs, a thread that serves its accesses to the devices.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use devices::{Bus, ExitEvent, ExitReason};
use observe::TranslatedSampler;
use tcg_plugin::protocol::{Access, Message, Request};
use vmm_error::{Error, Result};
use vmm_sys_util::eventfd::EventFd;

/// What the vCPUs' threads share with the main one.
pub struct Shared {
    pub bus: Arc<Bus>,
    /// A write to one of these addresses only signals the event, as with KVM's ioeventfd.
    pub doorbells: Vec<(u64, EventFd)>,
    /// For each vCPU, how often it has become dormant or woken. It is dormant while that is odd.
    pub sleeps: Vec<AtomicU64>,
    pub unknown_event: OnceLock<u64>,
    pub sampler: OnceLock<TranslatedSampler>,
    /// The vCPUs get no answer before this is set.
    pub started: OnceLock<()>,
}

/// Fails if QEMU has gone. `None` is a message that the plugin never sends.
pub fn receive(mut socket: &UnixStream) -> io::Result<Option<Request>> {
    let mut message = [0; size_of::<Message>()];
    socket.read_exact(&mut message).map(|()| Request::decode(&message))
}

fn read_words(mut socket: &UnixStream, count: usize) -> io::Result<Vec<u64>> {
    let mut words = vec![[0; size_of::<u64>()]; count];
    socket.read_exact(words.as_flattened_mut())?;
    Ok(words.into_iter().map(u64::from_le_bytes).collect())
}

impl Shared {
    fn read(&self, Access { is_port, address, size }: Access) -> Option<u64> {
        let mut word = [0; size_of::<u64>()];
        match is_port {
            true => self.bus.pio_read(address.try_into().ok()?, &mut word[..size]),
            false => self.bus.mmio_read(address, &mut word[..size]),
        }
        Some(u64::from_le_bytes(word))
    }

    fn write(&self, Access { is_port, address, size }: Access, value: u64) -> Option<()> {
        let data = &value.to_le_bytes()[..size];
        match self.doorbells.iter().find(|(doorbell, _)| *doorbell == address) {
            _ if is_port => self.bus.pio_write(address.try_into().ok()?, data),
            // The counter would take centuries to fill.
            Some((_, event)) => _ = event.write(1),
            None => self.bus.mmio_write(address, data),
        }
        Some(())
    }

    fn answer(&self, vcpu: u32, request: Request, socket: &UnixStream) -> Option<u64> {
        match request {
            Request::Read(access) => return self.read(access),
            Request::Write(access, value) => self.write(access, value)?,
            Request::Dormant(_) => _ = self.sleeps[vcpu as usize].fetch_add(1, SeqCst),
            Request::UnknownEvent(event) => _ = self.unknown_event.set(event),
            Request::Sample(sample) => {
                // If QEMU has gone in mid-message, the next read finds that out.
                if let [Ok(kernel), Ok(user)] = sample.frames.map(|count| read_words(socket, count))
                {
                    self.sampler.get()?.add(vcpu, &sample, [kernel, user]);
                }
            }
            Request::Started(_) => return None,
        }
        Some(0)
    }

    pub fn serve(&self, vcpu: u32, mut socket: &UnixStream, exit: &ExitEvent) -> Result<()> {
        let nonsense =
            || Error::new("QEMU's plugin sent nonsense").try_this("report this as a bug");
        self.started.wait();
        while let Ok(request) = receive(socket) {
            let request = request.ok_or_else(nonsense)?;
            let answer = self.answer(vcpu, request, socket).ok_or_else(nonsense)?;
            // As with KVM, the guest gets no further than the access that ended it.
            if exit.is_requested() {
                return Ok(());
            }
            if !request.is_notice() && socket.write_all(&answer.to_le_bytes()).is_err() {
                break;
            }
        }
        // QEMU exits at a triple fault. The main thread finds out if there was another cause.
        exit.request(ExitReason::TripleFault);
        Ok(())
    }
}
