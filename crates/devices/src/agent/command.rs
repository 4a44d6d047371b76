//! Relays a command's streams and results between its agent and the host.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};

use agent::protocol::{Reply, Request, Stream};
use serde::{Deserialize, Serialize};
use vm_device::DevicePio;
use vm_device::bus::PioAddress;
use vmm_error::{Context, Error, Kind, Remedy, Result, printable};

use super::copy_out::CopyOut;
use crate::exit::{ExitEvent, ExitReason};
use crate::interrupt::Interrupt;
use crate::legacy::uart::{Uart, UartState};
use crate::sink::Sink;
use crate::sync::lock;

/// The status that a shell gives a command which exists and cannot be run.
pub const CANNOT_RUN: u8 = 126;

/// What is on its way to the program. The main thread fills it, so nobody may wait with it locked.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Inbound {
    started: bool,
    interrupt: bool,
    #[serde(skip)]
    describe: bool,
    /// One chunk of standard input, or its end.
    input: Option<Reply>,
}

struct Outbound {
    stdout: Sink,
    stderr: Sink,
    copy_out: CopyOut,
    first_not_copied: Option<String>,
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
    exit: Arc<ExitEvent>,
}

impl CommandRelay {
    pub fn new(interrupt: Interrupt, copy_out: CopyOut, exit: &Arc<ExitEvent>) -> Result<Self> {
        let outbound = Outbound {
            stdout: Sink::duplicate(io::stdout(), exit).cannot("use standard output")?,
            stderr: Sink::duplicate(io::stderr(), exit).cannot("use standard error")?,
            copy_out,
            first_not_copied: None,
        };
        Ok(Self {
            doorbell: Uart::new(interrupt, io::sink()).into(),
            inbound: Mutex::default(),
            outbound: outbound.into(),
            exit: exit.clone(),
        })
    }

    pub fn save(&self) -> Result<CommandState> {
        if lock(&self.outbound).copy_out.is_in_mid_file() {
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

    /// Has the agent describe the guest's processes.
    pub(super) fn ask_for_descriptions(&self) {
        let mut inbound = lock(&self.inbound);
        inbound.describe = true;
        // Before the start, the agent's end of the doorbell may not be open.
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
        self.try_answer(request).unwrap_or_else(|reason| {
            self.exit.request(reason);
            Reply::Done
        })
    }

    fn try_answer(&self, request: Request) -> Result<Reply, ExitReason> {
        let outbound = || lock(&self.outbound);
        match request {
            Request::Started => {
                let mut inbound = lock(&self.inbound);
                inbound.started = true;
                if inbound.describe {
                    self.ring();
                }
                self.exit.wake_main_thread();
                Ok(())
            }
            Request::Failed(cause) => Err(Error::new(format!("cannot run the command in the guest: {}", printable(cause)))
                .try_this("--copy what the program needs, and use a kernel with the options that docs/usage.md lists")
                .with_status(CANNOT_RUN)),
            Request::Output(stream, bytes) => return outbound().print(stream, bytes).map_err(ExitReason::Failed),
            Request::Poll { wants_input } => return Ok(self.next_inbound(wants_input)),
            Request::Folder(item) => outbound().copy_out.make_folder(&item),
            Request::File(item, permissions) => outbound().copy_out.begin_file(&item, permissions),
            Request::FileData(bytes) => outbound().copy_out.write(bytes),
            Request::FileEnd => outbound().copy_out.end_file(),
            Request::NotCopied(cause) => {
                outbound().first_not_copied.get_or_insert_with(|| printable(cause));
                Ok(())
            }
            // The agent's port answers these itself.
            Request::Describe(..) | Request::Energy => Ok(()),
            Request::Finished(status) => return Err(outbound().conclude(status)),
        }
        .map(|()| Reply::Done)
        .map_err(ExitReason::Failed)
    }

    fn next_inbound(&self, wants_input: bool) -> Reply {
        let mut inbound = lock(&self.inbound);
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

impl Outbound {
    fn print(&mut self, stream: Stream, bytes: &[u8]) -> Result<Reply> {
        let sink = match stream {
            Stream::Stdout => &mut self.stdout,
            Stream::Stderr => &mut self.stderr,
        };
        match sink.send(bytes) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(Reply::Closed),
            sent => sent
                .map(|()| Reply::Done)
                .cannot("write the command's output")
                .or_try("make room for it, or send it elsewhere"),
        }
    }

    fn conclude(&mut self, status: u8) -> ExitReason {
        let Some(cause) = self.first_not_copied.take() else {
            return ExitReason::Exited(status);
        };
        let error = Error::new(format!("cannot copy out {cause}"))
            .try_this("check that the command makes that file");
        ExitReason::Failed(if status == 0 { error } else { error.with_status(status) })
    }
}
