//! Agents of each protocol version, as the bytes that they send.

use std::sync::{Arc, mpsc};

use agent::protocol::PORT;
use guest_processes::Update;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::command::CommandRelay;
use super::copy_out::CopyOut;
use super::descriptions::Listener;
use super::port::AgentPort;
use crate::bus::Bus;
use crate::exit::{ExitEvent, ExitReason};
use crate::interrupt::Interrupt;

struct Guest {
    memory: GuestMemoryMmap,
    bus: Bus,
    agent: Arc<AgentPort>,
    exit: Arc<ExitEvent>,
}

impl Guest {
    fn new() -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 0x2000)]).unwrap();
        let (exit, copy_out) = (ExitEvent::new().unwrap(), CopyOut::new(&[], 0).unwrap());
        let command = CommandRelay::new(Interrupt::new().unwrap(), copy_out, &exit).unwrap();
        let agent = Arc::new(AgentPort::new(memory.clone(), Some(command.into())));
        let mut bus = Bus::default();
        bus.add_ports(AgentPort::PORTS, agent.clone()).unwrap();
        Self { memory, bus, agent, exit }
    }

    fn call(&self, port: u16, request: &[u8]) -> [u8; 32] {
        self.memory.write_slice(request, GuestAddress(0x1000)).unwrap();
        self.bus.pio_write(port, &1_u32.to_le_bytes());
        self.memory.read_obj(GuestAddress(0x1000)).unwrap()
    }
}

#[test]
fn command_of_each_version_gets_its_input_and_gives_its_status() {
    for (port, header, reply_header) in [
        (0x610, &[][..], &[][..]),
        (PORT, &[0, 2], &[1, 4]),
        (PORT, &[0, 3], &[1, 4]),
        (PORT, &[0, 4], &[1, 4]),
    ] {
        let guest = Guest::new();
        guest.call(port, &[header, &[0]].concat());
        guest.agent.command().unwrap().send_input(b"hi");
        let reply = guest.call(port, &[header, &[3, 1]].concat());
        assert!(reply.starts_with(&[reply_header, b"\x02\x02hi"].concat()), "{reply:?}");
        guest.call(port, &[header, &[9, 7]].concat());
        assert!(matches!(guest.exit.take_reason(), Some(ExitReason::Exited(7))));
    }
}

#[test]
fn version_1_describes_processes_and_reads_energy_at_its_own_ports() {
    let (guest, (sink, heard)) = (Guest::new(), mpsc::channel());
    let sink = Box::new(move |update: &Update| sink.send(update.clone()).unwrap());
    guest.agent.set_sink(Listener::Energy, Some(sink));
    let reply = guest.call(0x614, &[0, 0]);
    let (signature, id, wants_symbols): ([u8; 5], u64, bool) =
        postcard::from_bytes(&reply).unwrap();
    assert_eq!((&signature, wants_symbols), (b"VMPT\x01", false));
    for id in [id + 1, id] {
        guest.call(
            0x614,
            &postcard::to_stdvec(&(Some((id, false)), vec![Update::Lost(3)])).unwrap(),
        );
    }
    assert_eq!(Vec::from_iter(heard.try_iter()), [Update::Lost(3)]);

    let mut word = [0; 4];
    for (shown, read) in [(None, u32::MAX), (Some(5_999), 5)] {
        guest.agent.show_energy(shown);
        guest.bus.pio_read(0x618, &mut word);
        assert_eq!(word, read.to_le_bytes());
    }
}

#[test]
fn newer_agent_is_told_the_version_and_nonsense_ends_a_command() {
    let guest = Guest::new();
    assert!(guest.call(PORT, &[0, 5, 9, 7]).starts_with(&[1, 4]));
    assert!(!guest.exit.is_requested());
    guest.call(PORT, &[0, 2, 99]);
    let Some(ExitReason::Failed(error)) = guest.exit.take_reason() else { panic!("it goes on") };
    assert!(error.to_string().contains("nonsense"));
}
