//! What the VMM and the plugin say to each other.
//!
//! The VMM gives its [`Settings`] as the plugin's argument. Each vCPU then has a stream socket, down
//! which it sends [`Request`]s. The VMM answers each with one word, unless it is a notice.

use core::fmt;
use core::ops::Range;

use crate::stack::MAX_FRAMES;

/// The oldest QEMU whose plugin interface has version 7.
pub const OLDEST_QEMU: (u32, u32) = (11, 1);
pub const MAX_VCPUS: usize = 254;
/// Accesses to these physical addresses go to the VMM.
pub const MMIO: Range<u64> = 0xd000_0000..0xe000_0000;
/// The ports of the real-time clock, which QEMU serves itself.
pub const RTC_PORTS: Range<u16> = 0x70..0x72;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The descriptor of the first vCPU's socket. The others follow it.
    pub first_socket: u32,
    pub vcpus: u32,
    pub tsc_khz: u32,
    pub has_pmu: bool,
    /// The time between two samples of a vCPU's thread, or zero for no samples.
    pub sample_microseconds: u32,
}

impl fmt::Display for Settings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first_socket, vcpus, tsc_khz, has_pmu, sample_microseconds } = *self;
        write!(
            out,
            "settings={first_socket}:{vcpus}:{tsc_khz}:{}:{sample_microseconds}",
            u8::from(has_pmu)
        )
    }
}

impl Settings {
    pub fn parse(argument: &str) -> Option<Self> {
        let mut numbers = argument.strip_prefix("settings=")?.split(':');
        let mut next = || numbers.next()?.parse().ok();
        Some(Self {
            first_socket: next()?,
            vcpus: next()?,
            tsc_khz: next()?,
            has_pmu: next()? != 0,
            sample_microseconds: next()?,
        })
    }
}

/// An access of up to eight bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub is_port: bool,
    pub address: u64,
    pub size: usize,
}

/// Where a vCPU's thread was. The frames of the guest's stack follow it, a word for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    /// By `CLOCK_MONOTONIC_RAW`, in nanoseconds.
    pub time: u64,
    /// The CPU time that the thread has taken since its last sample.
    pub nanoseconds: u64,
    /// The code at `host_rip` was in a system call.
    pub in_kernel: bool,
    pub host_rip: u64,
    pub cr3: u64,
    /// How many frames are the kernel's, and how many then user mode's.
    pub frames: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// The first notice, with the ID of the vCPU's thread.
    Started(u32),
    /// A notice of whether the vCPU sleeps with interrupts off.
    Dormant(bool),
    /// A notice that the guest has enabled a counter for this event, which the PMU lacks.
    UnknownEvent(u64),
    Read(Access),
    Write(Access, u64),
    /// A notice too, as waking the VMM and then the vCPU can take most of a millisecond.
    Sample(Sample),
}

const WORDS: usize = 8;
pub type Message = [u8; WORDS * size_of::<u64>()];

impl Request {
    pub fn is_notice(self) -> bool {
        !matches!(self, Self::Read(_) | Self::Write(..))
    }

    pub fn encode(self) -> Message {
        let words: &[u64] = match self {
            Self::Started(thread) => &[0, thread.into()],
            Self::Dormant(is_dormant) => &[1, is_dormant.into()],
            Self::UnknownEvent(eventsel) => &[2, eventsel],
            Self::Read(Access { is_port, address, size }) => {
                &[3, is_port.into(), address, size as u64]
            }
            Self::Write(Access { is_port, address, size }, value) => {
                &[4, is_port.into(), address, size as u64, value]
            }
            Self::Sample(Sample { time, nanoseconds, in_kernel, host_rip, cr3, frames }) => &[
                5,
                time,
                nanoseconds,
                in_kernel.into(),
                host_rip,
                cr3,
                frames[0] as u64,
                frames[1] as u64,
            ],
        };
        let mut message = [0; size_of::<Message>()];
        for (bytes, word) in message.as_chunks_mut().0.iter_mut().zip(words) {
            *bytes = word.to_le_bytes();
        }
        message
    }

    pub fn decode(message: &Message) -> Option<Self> {
        let words: [u64; WORDS] =
            core::array::from_fn(|index| u64::from_le_bytes(message.as_chunks().0[index]));
        let access = |is_port, address, size: u64| {
            let size = size.try_into().ok().filter(|size| (1..=size_of::<u64>()).contains(size))?;
            Some(Access { is_port: is_port != 0, address, size })
        };
        Some(match words {
            [0, thread, ..] => Self::Started(thread.try_into().ok()?),
            [1, is_dormant, ..] => Self::Dormant(is_dormant != 0),
            [2, eventsel, ..] => Self::UnknownEvent(eventsel),
            [3, is_port, address, size, ..] => Self::Read(access(is_port, address, size)?),
            [4, is_port, address, size, value, ..] => {
                Self::Write(access(is_port, address, size)?, value)
            }
            [5, time, nanoseconds, in_kernel, host_rip, cr3, kernel, user] => {
                let count =
                    |frames: u64| frames.try_into().ok().filter(|&frames| frames <= MAX_FRAMES);
                let (frames, in_kernel) = ([count(kernel)?, count(user)?], in_kernel != 0);
                Self::Sample(Sample { time, nanoseconds, in_kernel, host_rip, cr3, frames })
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_that_is_sent_arrives_unchanged() {
        let access = Access { is_port: true, address: 0x3f8, size: 2 };
        let sample = Sample {
            time: 1,
            nanoseconds: 2,
            in_kernel: true,
            host_rip: 3,
            cr3: 4,
            frames: [5, 6],
        };
        for request in [
            Request::Started(7),
            Request::Dormant(true),
            Request::UnknownEvent(0x412e),
            Request::Read(access),
            Request::Write(access, u64::MAX),
            Request::Sample(sample),
        ] {
            assert_eq!(Request::decode(&request.encode()), Some(request));
        }
        let settings = Settings {
            first_socket: 9,
            vcpus: 3,
            tsc_khz: 2_400_001,
            has_pmu: true,
            sample_microseconds: 5,
        };
        assert_eq!(Settings::parse(&settings.to_string()), Some(settings));
    }

    #[test]
    fn access_that_is_wider_than_a_word_is_not_a_request() {
        let access = Access { is_port: false, address: 0, size: 9 };
        assert_eq!(Request::decode(&Request::Read(access).encode()), None);
    }
}
