//! Carries the devices' interrupts to QEMU's I/O APIC.
//!
//! A plugin cannot wake a halted vCPU. QEMU's qtest protocol can, as it sets any input of a device.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use devices::Interrupt;
use vmm_error::{Context, Error, Result, printable};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

const ACTION: &str = "pass an interrupt on to QEMU";

pub struct Interrupts {
    epoll: Epoll,
    qtest: BufReader<UnixStream>,
    /// Each line, and its pin.
    lines: Vec<(Interrupt, u32)>,
}

impl Interrupts {
    pub fn new(qtest: UnixStream, lines: Vec<(Interrupt, u32)>) -> Result<Self> {
        let epoll = Epoll::new().cannot(ACTION)?;
        let events = lines.iter().map(|(line, _)| line.event().as_raw_fd());
        for (index, descriptor) in (0..).zip(events.chain([qtest.as_raw_fd()])) {
            let event = EpollEvent::new(EventSet::IN, index);
            epoll.ctl(ControlOperation::Add, descriptor, event).cannot(ACTION)?;
        }
        Ok(Self { epoll, qtest: BufReader::new(qtest), lines })
    }

    /// Returns QEMU's replies. Waiting for them keeps either side from filling the socket.
    fn pulse(&mut self, pin: u32) -> io::Result<String> {
        let set = |level| format!("set_irq_in /machine/ioapic unnamed-gpio-in {pin} {level}\n");
        self.qtest.get_ref().write_all([1, 0].map(set).concat().as_bytes())?;
        let mut replies = String::new();
        for _ in 0..2 {
            if self.qtest.read_line(&mut replies)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(replies)
    }

    /// Returns when QEMU has gone, which the vCPUs' threads report.
    pub fn serve(mut self) -> Result<()> {
        let mut ready = [EpollEvent::default()];
        loop {
            match self.epoll.wait(-1, &mut ready) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                waited => waited.cannot(ACTION)?,
            };
            // QEMU never speaks first, so its socket is ready only once it has closed.
            let index = usize::try_from(ready[0].data()).cannot(ACTION)?;
            let Some((line, pin)) = self.lines.get(index) else { return Ok(()) };
            line.event().read().cannot(ACTION)?;
            let Ok(replies) = self.pulse(*pin) else { return Ok(()) };
            if replies != "OK\nOK\n" {
                return Err(Error::new(format!(
                    "cannot {ACTION}: it answers {}",
                    printable(&replies)
                ))
                .try_this("another version of QEMU, and report this as a bug"));
            }
        }
    }
}
