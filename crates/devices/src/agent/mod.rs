//! The VMM's end of the agents' protocol. The vCPU that sends a request serves it.

mod command;
mod copy_out;
mod descriptions;
mod outbound;
mod port;
#[cfg(test)]
mod tests;

pub use self::command::{CANNOT_RUN, CommandRelay, CommandState};
pub use self::copy_out::CopyOut;
pub use self::descriptions::{Listener, UpdateSink};
pub use self::outbound::Delivery;
pub use self::port::AgentPort;
