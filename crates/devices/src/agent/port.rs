//! The I/O ports at which agents send their requests.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use agent::protocol::{Header, PAGE_SIZE, PORT, Reply, Request, Subscription, VERSION};
use guest_processes::Update;
use vm_device::DevicePio;
use vm_device::bus::PioAddress;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::command::CommandRelay;
use super::descriptions::{Descriptions, Listener, UpdateSink};
use crate::sync::lock;

// The agents of protocol version 1 have a port for each subject, and send no header.
const V1_COMMAND_PORT: u16 = 0x610;
const V1_DESCRIPTIONS_PORT: u16 = 0x614;
const V1_ENERGY_PORT: u16 = 0x618;
const V1_SIGNATURE: [u8; 4] = *b"VMPT";

const NOT_TOLD: u32 = u32::MAX;

pub struct AgentPort {
    memory: GuestMemoryMmap,
    command: Option<Arc<CommandRelay>>,
    descriptions: Mutex<Descriptions>,
    millijoules: AtomicU32,
}

impl AgentPort {
    pub const PORTS: Range<u16> = V1_COMMAND_PORT..PORT + 4;

    pub fn new(memory: GuestMemoryMmap, command: Option<Arc<CommandRelay>>) -> Self {
        Self { memory, command, descriptions: Mutex::default(), millijoules: NOT_TOLD.into() }
    }

    pub fn command(&self) -> Option<&CommandRelay> {
        self.command.as_deref()
    }

    /// A command's agent is told of the change at once. Any other agent asks by itself.
    pub fn set_sink(&self, listener: Listener, sink: Option<UpdateSink>) {
        lock(&self.descriptions).set_sink(listener, sink);
        self.command().inspect(|command| command.ask_for_descriptions());
    }

    /// Sets the energy that the guest is told when it asks.
    pub fn show_energy(&self, microjoules: Option<u64>) {
        let millijoules = microjoules.and_then(|total| (total / 1000 % (1 << 31)).try_into().ok());
        self.millijoules.store(millijoules.unwrap_or(NOT_TOLD), Relaxed);
    }

    fn answer(&self, request: Request) -> Option<Reply> {
        match request {
            Request::Describe(answered, updates) => {
                let (subscription, host_time) =
                    lock(&self.descriptions).receive(answered, &updates);
                Some(Reply::Described { subscription, host_time })
            }
            Request::Energy => Some(match self.millijoules.load(Relaxed) {
                NOT_TOLD => Reply::Done,
                millijoules => Reply::Millijoules(millijoules),
            }),
            request => Some(self.command()?.answer(request)),
        }
    }

    /// Returns `None` if the page holds no request.
    fn serve(&self, port: u16, frame: u32) -> Option<()> {
        // The request is parsed from a copy, since another vCPU could change the page meanwhile.
        let (address, mut page) =
            (GuestAddress(u64::from(frame) * PAGE_SIZE as u64), [0; PAGE_SIZE]);
        self.memory.read_slice(&mut page, address).ok()?;
        let reply = match port {
            PORT => {
                let (asked, body): (Header, _) = postcard::take_from_bytes(&page).ok()?;
                let reply = match asked.version {
                    ..=VERSION => self.answer(postcard::from_bytes(body).ok()?)?,
                    _ => Reply::Done,
                };
                postcard::to_slice(&(Header { is_reply: true, version: VERSION }, reply), &mut page)
            }
            V1_COMMAND_PORT => {
                let reply = self.command()?.answer(postcard::from_bytes(&page).ok()?);
                postcard::to_slice(&reply, &mut page)
            }
            V1_DESCRIPTIONS_PORT => {
                let (answered, updates): (Option<Subscription>, Vec<Update>) =
                    postcard::from_bytes(&page).ok()?;
                let reply = (V1_SIGNATURE, lock(&self.descriptions).receive(answered, &updates));
                postcard::to_slice(&reply, &mut page)
            }
            _ => return None,
        };
        self.memory.write_slice(reply.ok()?, address).ok()
    }
}

impl DevicePio for AgentPort {
    fn pio_read(&self, base: PioAddress, offset: u16, data: &mut [u8]) {
        if let (V1_ENERGY_PORT, Ok(word)) = (base.0 + offset, <&mut [u8; 4]>::try_from(data)) {
            *word = self.millijoules.load(Relaxed).to_le_bytes();
        }
    }

    fn pio_write(&self, base: PioAddress, offset: u16, data: &[u8]) {
        let (port, Ok(frame)) = (base.0 + offset, data.try_into().map(u32::from_le_bytes)) else {
            return;
        };
        // A command's agent would wait for ever, or lose output, after a request that got no answer.
        if self.serve(port, frame).is_none() && matches!(port, PORT | V1_COMMAND_PORT) {
            self.command().inspect(|command| command.fail_for_nonsense(port));
        }
    }
}
