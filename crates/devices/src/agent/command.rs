//! Relays a command's streams and results between its agent and the host.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, UNIX_EPOCH};

use agent::protocol::{Reply, Request, WindowSize};
use serde::{Deserialize, Serialize};
use vm_device::DevicePio;
use vm_device::bus::PioAddress;
use vmm_error::{Error, Kind, Result, printable};

use super::copy_out::CopyOut;
use super::outbound::{Delivery, Outbound};
use crate::exit::{ExitEvent, ExitReason};
use crate::interrupt::Interrupt;
use crate::legacy::uart::{Uart, UartState};
use crate::sync::lock;

/// How long a reader may keep a program waiting that has been told to end.
const PATIENCE_WITH_READERS: Duration = Duration::from_millis(500);

/// The status that a shell gives a command which exists and cannot be run.
pub const CANNOT_RUN: u8 = 126;

/// What is on its way to the program. The main thread fills it, so nobody may wait with it locked.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Inbound {
    started: bool,
    /// The agent speaks version 2 or later, and so takes any signal, and a seed.
    #[serde(default)]
    is_current: bool,
    interrupt: bool,
    /// Replies that go before all others.
    #[serde(default)]
    orders: Vec<Reply>,
    #[serde(skip)]
    describe: bool,
    #[serde(skip)]
    translated: bool,
    /// One chunk of standard input, or its end.
    input: Option<Reply>,
}

#[derive(Serialize, Deserialize)]
pub struct CommandState {
    doorbell: UartState,
    inbound: Inbound,
}

/// As a device, this is the serial port that tells the agent to poll.
pub struct CommandRelay {
    doorbell: Mutex<Uart<io::Sink>>,
    inbound: Mutex<Inbound>,
    outbound: Mutex<Outbound>,
    is_stopping: AtomicBool,
    /// How many requests have brought results.
    progress: AtomicU64,
    exit: Arc<ExitEvent>,
}

impl CommandRelay {
    pub fn new(interrupt: Interrupt, copy_out: CopyOut, exit: &Arc<ExitEvent>) -> Result<Self> {
        Ok(Self {
            doorbell: Uart::new(interrupt, io::sink()).into(),
            inbound: Inbound { is_current: true, ..Inbound::default() }.into(),
            outbound: Outbound::new(copy_out, exit)?.into(),
            is_stopping: false.into(),
            progress: 0.into(),
            exit: exit.clone(),
        })
    }

    pub fn save(&self) -> Result<CommandState> {
        if lock(&self.outbound).is_copying() {
            return Err(Error::new(
                "cannot save a VM whose command has ended, and is copying its results out",
            )
            .try_this("resume it, and let it end")
            .with_kind(Kind::Conflict));
        }
        let doorbell = UartState(lock(&self.doorbell).state());
        Ok(CommandState { doorbell, inbound: lock(&self.inbound).clone() })
    }

    pub fn restore(&self, state: CommandState) -> Result<()> {
        *lock(&self.inbound) = state.inbound;
        state.doorbell.restore(&mut lock(&self.doorbell))
    }

    pub fn has_started(&self) -> bool {
        lock(&self.inbound).started
    }

    pub fn wants_input(&self) -> bool {
        let inbound = lock(&self.inbound);
        inbound.started && inbound.input.is_none()
    }

    /// Passes on a chunk of standard input, when it is [wanted](Self::wants_input). An empty one is
    /// the end.
    pub fn send_input(&self, chunk: &[u8]) {
        lock(&self.inbound).input =
            Some(if chunk.is_empty() { Reply::EndOfInput } else { Reply::Input(chunk.to_vec()) });
        self.ring();
    }

    /// Has the agent send SIGINT to the program.
    pub fn interrupt(&self) {
        lock(&self.inbound).interrupt = true;
        self.ring();
    }

    /// Has the agent send a signal that should end the program. Returns whether it can.
    ///
    /// From now on, a signal to a vCPU that waits for a reader of the output ends that wait.
    pub fn stop(&self, signal: i32) -> bool {
        self.is_stopping.store(true, Relaxed);
        self.order(Reply::Signal(signal))
    }

    /// Has the agent send a signal that the program may well outlive.
    pub fn pass_on(&self, signal: i32) {
        self.order(Reply::Signal(signal));
    }

    pub fn resize(&self, size: WindowSize) {
        self.order(Reply::Resize(size));
    }

    /// Returns whether the agent can reseed the guest. It does so before it passes on any input.
    pub fn reseed(&self, seed: [u8; 32]) -> bool {
        self.order(Reply::Reseed(seed))
    }

    /// Tells the agent, before it starts the program, that the guest is translated and what time it is.
    pub fn tell_of_translation(&self) {
        lock(&self.inbound).translated = true;
    }

    fn order(&self, reply: Reply) -> bool {
        let mut inbound = lock(&self.inbound);
        // As with signals, one that is still pending stands for another of its kind.
        if inbound.is_current {
            inbound.orders.retain(|pending| *pending != reply);
            inbound.orders.push(reply);
            self.ring_if_started(&inbound);
        }
        inbound.is_current
    }

    /// A count that is zero until the program has ended, and rises while its results arrive.
    pub fn progress(&self) -> u64 {
        self.progress.load(Relaxed)
    }

    /// Call this once the vCPUs have stopped.
    pub fn conclude(&self) -> Delivery {
        lock(&self.outbound).conclude()
    }

    /// Has the agent describe the guest's processes.
    pub(super) fn ask_for_descriptions(&self) {
        let mut inbound = lock(&self.inbound);
        inbound.describe = true;
        self.ring_if_started(&inbound);
    }

    /// Before the start, the agent's end of the doorbell may not be open.
    fn ring_if_started(&self, inbound: &Inbound) {
        if inbound.started {
            self.ring();
        }
    }

    fn ring(&self) {
        // If the FIFO is full, the bell is ringing already.
        let _ = lock(&self.doorbell).enqueue_raw_bytes(b"!");
    }

    pub(super) fn fail_for_nonsense(&self, port: u16) {
        let error = Error::new("the guest wrote nonsense to the port of the VMM's agent")
            .try_this(format!("keep the guest's programs off I/O port {port:#x}"));
        self.exit.request(ExitReason::Failed(error));
    }

    pub(super) fn answer(&self, request: Request) -> Reply {
        match request {
            Request::Started => {
                let mut inbound = lock(&self.inbound);
                inbound.started = true;
                if inbound.describe || !inbound.orders.is_empty() {
                    self.ring();
                }
                self.exit.wake_main_thread();
            }
            Request::Failed(cause) => {
                let error = Error::new(format!("cannot run the command in the guest: {}", printable(cause)))
                    .try_this("--copy or --share what the program needs, and use a kernel with the options that docs/usage.md lists");
                self.exit.request(ExitReason::Failed(error.with_status(CANNOT_RUN)));
            }
            Request::Output(stream, bytes) => {
                let start = Instant::now();
                let gives_up =
                    || self.is_stopping.load(Relaxed) && start.elapsed() > PATIENCE_WITH_READERS;
                return lock(&self.outbound).print(stream, bytes, gives_up);
            }
            Request::Poll { wants_input } => return self.next_inbound(wants_input),
            Request::Finished(status) => {
                lock(&self.outbound).store(request);
                self.exit.request(ExitReason::Exited(status));
            }
            Request::Notice(_) => return lock(&self.outbound).store(request),
            about_results => {
                self.progress.fetch_add(1, Relaxed);
                return lock(&self.outbound).store(about_results);
            }
        }
        Reply::Done
    }

    fn next_inbound(&self, wants_input: bool) -> Reply {
        let mut inbound = lock(&self.inbound);
        if !inbound.orders.is_empty() {
            return inbound.orders.remove(0);
        }
        if std::mem::take(&mut inbound.translated) {
            return Reply::Translated(UNIX_EPOCH.elapsed().unwrap_or_default());
        }
        if std::mem::take(&mut inbound.interrupt) {
            return Reply::Interrupt;
        }
        if std::mem::take(&mut inbound.describe) {
            return Reply::Describe;
        }
        let Some(input) = inbound.input.take_if(|_| wants_input) else { return Reply::Done };
        self.exit.wake_main_thread();
        input
    }
}

impl DevicePio for CommandRelay {
    fn pio_read(&self, _: PioAddress, offset: u16, data: &mut [u8]) {
        if let ([byte], Ok(register)) = (data, offset.try_into()) {
            *byte = lock(&self.doorbell).read(register);
        }
    }

    fn pio_write(&self, _: PioAddress, offset: u16, data: &[u8]) {
        if let (&[byte], Ok(register)) = (data, offset.try_into()) {
            // The write fails only on what a guest does to itself.
            let _ = lock(&self.doorbell).write(register, byte);
        }
    }
}
