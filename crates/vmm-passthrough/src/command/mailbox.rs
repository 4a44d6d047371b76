//! The VMM's end of the conversation with its agent, served on the calling vCPU's thread.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard};

use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;

use super::CopyOut;
use super::pack::CANNOT_RUN;
use super::protocol::{Reply, Request, Stream};
use crate::devices::uart::{Device, Uart, UartState};
use crate::ending::{Ending, Finish, Stop};
use crate::error::{Context, Error, Remedy, Result, printable};
use crate::link::Page;
use crate::lock;
use crate::sink::Sink;

/// What is on its way to the program. The supervisor fills it, so nobody waits while holding it.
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
pub struct MailboxState {
    doorbell: UartState,
    inbound: Inbound,
}

pub struct Mailbox {
    memory: GuestMemoryMmap,
    doorbell: Mutex<Device<io::Sink>>,
    inbound: Mutex<Inbound>,
    outbound: Mutex<Outbound>,
    finish: Arc<Finish>,
}

impl Mailbox {
    pub fn new(
        vm: &VmFd,
        memory: &GuestMemoryMmap,
        copy_out: CopyOut,
        finish: &Arc<Finish>,
    ) -> Result<Self> {
        let outbound = Outbound {
            stdout: Sink::duplicate(io::stdout(), finish).cannot("use standard output")?,
            stderr: Sink::duplicate(io::stderr(), finish).cannot("use standard error")?,
            copy_out,
            first_not_copied: None,
        };
        Ok(Self {
            memory: memory.clone(),
            doorbell: Uart::DOORBELL.attach(vm, io::sink())?.into(),
            inbound: Mutex::default(),
            outbound: outbound.into(),
            finish: finish.clone(),
        })
    }

    pub fn save(&self) -> Result<MailboxState> {
        if lock(&self.outbound).copy_out.is_in_mid_file() {
            return Err(Error::new(
                "cannot save a VM whose command has ended, and is copying its results out",
            )
            .try_this("resume it, and let it finish"));
        }
        let doorbell = UartState(self.doorbell().state());
        Ok(MailboxState { doorbell, inbound: lock(&self.inbound).clone() })
    }

    pub fn restore(&self, state: MailboxState) -> Result<()> {
        *lock(&self.inbound) = state.inbound;
        state.doorbell.restore(&mut self.doorbell())
    }

    pub fn doorbell(&self) -> MutexGuard<'_, Device<io::Sink>> {
        lock(&self.doorbell)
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
    pub fn ask_for_descriptions(&self) {
        let mut inbound = lock(&self.inbound);
        inbound.describe = true;
        // Until then its end of the doorbell may not be open.
        if inbound.started {
            self.ring();
        }
    }

    fn ring(&self) {
        // If the FIFO is full, the bell is ringing already.
        let _ = self.doorbell().enqueue_raw_bytes(b"!");
    }

    /// Answers the request in a guest page. Returns a stop if it ends the VM.
    pub fn serve(&self, frame: u32) -> Option<Stop> {
        let garbled = || {
            Stop::Failed(
                Error::new("the guest wrote nonsense to the VMM's mailbox port")
                    .try_this("keep the guest's programs off I/O port 0x610"),
            )
        };
        let Some(page) = Page::read(&self.memory, frame) else { return Some(garbled()) };
        match page.request().map(|request| self.answer(request)) {
            Some(Ok(reply)) => page.reply(&reply).is_none().then(garbled),
            Some(Err(stop)) => Some(stop),
            None => Some(garbled()),
        }
    }

    fn answer(&self, request: Request) -> std::result::Result<Reply, Stop> {
        let outbound = || lock(&self.outbound);
        match request {
            Request::Started => {
                let mut inbound = lock(&self.inbound);
                inbound.started = true;
                if inbound.describe {
                    self.ring();
                }
                self.finish.wake_supervisor();
                Ok(())
            }
            Request::Failed(cause) => Err(Error::new(format!("cannot run the command in the guest: {}", printable(cause)))
                .try_this("--copy what the program needs, and use a kernel with the options that docs/usage.md lists")
                .with_status(CANNOT_RUN)),
            Request::Output(stream, bytes) => return outbound().print(stream, bytes).map_err(Stop::Failed),
            Request::Poll { wants_input } => return Ok(self.next_inbound(wants_input)),
            Request::Folder(item) => outbound().copy_out.make_folder(&item),
            Request::File(item, permissions) => outbound().copy_out.begin_file(&item, permissions),
            Request::FileData(bytes) => outbound().copy_out.write(bytes),
            Request::FileEnd => outbound().copy_out.end_file(),
            Request::NotCopied(cause) => {
                outbound().first_not_copied.get_or_insert_with(|| printable(cause));
                Ok(())
            }
            Request::Finished(status) => return Err(outbound().conclude(status)),
        }
        .map(|()| Reply::Done)
        .map_err(Stop::Failed)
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
        self.finish.wake_supervisor();
        input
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

    fn conclude(&mut self, status: u8) -> Stop {
        let Some(cause) = self.first_not_copied.take() else {
            return Stop::Ended(Ending::Exited(status));
        };
        let error = Error::new(format!("cannot copy out {cause}"))
            .try_this("check that the command makes that file");
        Stop::Failed(if status == 0 { error } else { error.with_status(status) })
    }
}
