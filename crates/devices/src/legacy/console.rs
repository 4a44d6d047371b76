//! The guest's console: a serial port with a backlog of input and a memory of its output.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vm_device::DevicePio;
use vm_device::bus::PioAddress;
use vmm_error::{Error, Result};

use super::uart::{Uart, UartState};
use crate::exit::{ExitEvent, ExitReason};
use crate::interrupt::Interrupt;
use crate::sink::Sink;
use crate::sync::lock;

/// This is enough to still hold a panic's first line after its backtrace.
const REMEMBERED_OUTPUT: usize = 16 * 1024;
const MAX_BACKLOG: usize = 64 * 1024;

struct Port {
    /// The UART prints into a buffer, so that this lock is never held while the host's reader stalls.
    uart: Uart<Vec<u8>>,
    backlog: VecDeque<u8>,
    recent_output: VecDeque<u8>,
}

enum Output {
    Nowhere,
    File(Sink),
    Failed(Error),
    /// A socket's client may go away.
    Client(Sink),
}

#[derive(Serialize, Deserialize)]
pub struct ConsoleState {
    uart: UartState,
    backlog: VecDeque<u8>,
}

pub struct Console {
    port: Mutex<Port>,
    /// This lock is taken before that of `port`.
    output: Mutex<Output>,
    /// A command may still finish when its console cannot be written. Any other VM ends then.
    has_command: bool,
    exit: Arc<ExitEvent>,
}

impl Console {
    pub fn new(
        interrupt: Interrupt,
        output: Option<Sink>,
        has_command: bool,
        exit: &Arc<ExitEvent>,
    ) -> Self {
        let uart = Uart::new(interrupt, Vec::new());
        let port = Port { uart, backlog: VecDeque::new(), recent_output: VecDeque::new() };
        let output = output.map_or(Output::Nowhere, Output::File).into();
        Self { port: port.into(), output, has_command, exit: exit.clone() }
    }

    /// Why the console of a command's guest could not be written, if so.
    pub fn take_failure(&self) -> Option<Error> {
        match std::mem::replace(&mut *lock(&self.output), Output::Nowhere) {
            Output::Failed(error) => Some(error),
            _ => None,
        }
    }

    /// Gives a client the recent output, and all from now on. The last client must have been hung
    /// up on, in case a vCPU waits for it.
    pub fn connect(&self, mut client: Sink) {
        let mut output = lock(&self.output);
        // A new socket has room for it. If the client has gone, the next byte finds that out.
        let _ = client.send(lock(&self.port).recent_output.make_contiguous());
        *output = Output::Client(client);
    }

    pub fn save(&self) -> ConsoleState {
        let port = lock(&self.port);
        ConsoleState { uart: UartState(port.uart.state()), backlog: port.backlog.clone() }
    }

    pub fn restore(&self, mut state: ConsoleState) -> Result<()> {
        let mut port = lock(&self.port);
        state.backlog.truncate(MAX_BACKLOG);
        port.backlog = state.backlog;
        state.uart.restore(&mut port.uart)
    }

    fn write(&self, register: u8, value: u8) -> Result<()> {
        let mut output = lock(&self.output);
        let mut port = lock(&self.port);
        // The write fails only on what a guest does to itself, such as overrunning the loopback.
        let _ = port.uart.write(register, value);
        self.refill(&mut port);
        let Some(byte) = port.uart.writer_mut().pop() else { return Ok(()) };
        if port.recent_output.len() == REMEMBERED_OUTPUT {
            port.recent_output.pop_front();
        }
        port.recent_output.push_back(byte);
        drop(port);

        match &mut *output {
            Output::Nowhere | Output::Failed(_) => {}
            Output::File(file) => {
                if let Err(cause) = file.send(&[byte]) {
                    let error =
                        Error::cannot("write the guest's console", cause).try_this("--serial null");
                    if !self.has_command {
                        return Err(error);
                    }
                    *output = Output::Failed(error);
                }
            }
            Output::Client(client) => {
                if client.send(&[byte]).is_err() {
                    *output = Output::Nowhere;
                }
            }
        }
        Ok(())
    }

    /// How much more input the backlog takes.
    pub fn room(&self) -> usize {
        MAX_BACKLOG - lock(&self.port).backlog.len()
    }

    /// Queues input, as far as there is [room](Self::room).
    pub fn type_in(&self, bytes: &[u8]) {
        let mut port = lock(&self.port);
        let room = MAX_BACKLOG - port.backlog.len();
        port.backlog.extend(bytes.iter().take(room));
        self.refill(&mut port);
    }

    pub fn recent_output(&self) -> String {
        String::from_utf8_lossy(lock(&self.port).recent_output.make_contiguous()).into_owned()
    }

    /// Moves input into the FIFO, but only while the guest raises RTS: a driver empties the FIFO as
    /// it probes and opens the port, and would throw away what was typed or piped in during boot.
    fn refill(&self, port: &mut Port) {
        const MODEM_CONTROL: u8 = 4;
        const REQUEST_TO_SEND: u8 = 1 << 1;
        if port.backlog.is_empty() || port.uart.read(MODEM_CONTROL) & REQUEST_TO_SEND == 0 {
            return;
        }
        let was_full = port.backlog.len() == MAX_BACKLOG;
        let taken = port.uart.enqueue_raw_bytes(port.backlog.as_slices().0).unwrap_or(0);
        port.backlog.drain(..taken);
        if was_full && taken > 0 {
            self.exit.wake_main_thread();
        }
    }
}

impl DevicePio for Console {
    fn pio_read(&self, _: PioAddress, offset: u16, data: &mut [u8]) {
        if let ([byte], Ok(register)) = (data, offset.try_into()) {
            let mut port = lock(&self.port);
            *byte = port.uart.read(register);
            self.refill(&mut port);
        }
    }

    fn pio_write(&self, _: PioAddress, offset: u16, data: &[u8]) {
        if let (&[byte], Ok(register)) = (data, offset.try_into())
            && let Err(error) = self.write(register, byte)
        {
            self.exit.request(ExitReason::Failed(error));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_waits_until_the_guest_raises_rts() {
        let console =
            Console::new(Interrupt::new().unwrap(), None, false, &ExitEvent::new().unwrap());
        let read = |register| {
            let mut byte = [0];
            console.pio_read(PioAddress(0), register, &mut byte);
            byte[0]
        };
        console.type_in(b"x");
        assert_eq!(read(5) & 1, 0);
        console.pio_write(PioAddress(0), 4, &[2]);
        assert_eq!([read(5) & 1, read(0)], [1, b'x']);
    }
}
