//! An agent describes the guest's processes to whoever on the host listens: a profile, or a meter.
//!
//! A guest may keep the agent of an earlier release, so these messages may not change.

mod agent;
mod port;

use guest_processes::Update;
use serde::{Deserialize, Serialize};

pub use self::agent::{Background, describe_this_guest};
pub use self::port::{DescriptionPort, Listeners};

pub const PORT: u16 = 0x614;

/// Each new listener needs to hear of all that exists, and so begins a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Audience {
    id: u64,
    wants_symbols: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Request {
    audience: Option<Audience>,
    updates: Vec<Update>,
}

#[derive(Serialize, Deserialize)]
struct Reply {
    /// Tells it from the request, which is what the page holds if no VMM answers.
    signature: [u8; 4],
    audience: Option<Audience>,
    host_time: u64,
}

const SIGNATURE: [u8; 4] = *b"VMPT";
