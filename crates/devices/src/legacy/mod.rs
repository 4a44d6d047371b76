//! The devices at a PC's fixed I/O ports.

pub mod acpi_events;
pub mod console;
pub mod power;
pub mod test_ports;
pub mod uart;
