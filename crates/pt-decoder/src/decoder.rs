//! Joins the packet layer to the timeline.

use crate::parse::{PIP_LENGTH, pip};
use crate::skim::skim;
use crate::stream::Consumer;
use crate::timeline::Timeline;
use crate::{Clocks, Counts, GuestClock, Kind, Packet, PacketDecoder, Run};

/// Turns the trace of one CPU or one thread into [`Run`]s. The [crate's page](crate) has an example.
///
/// A run ends when CR3, the mode or the VMCS changes, when packets are lost, and when tracing
/// pauses or the CPU sleeps. Time in which the address space is unknown is in no run.
/// Decoding allocates nothing, and how the stream is sliced makes no difference.
#[derive(Clone, Debug)]
pub struct Decoder {
    packets: PacketDecoder,
    timeline: Timeline,
}

impl Decoder {
    /// A decoder that waits for a PSB.
    pub fn new(clocks: Clocks) -> Self {
        Self { packets: PacketDecoder::new(), timeline: Timeline::new(clocks) }
    }

    /// Gives a host TSC from within weeks of the trace, for the bits that TSC packets lack.
    pub fn set_reference_tsc(&mut self, tsc: u64) {
        self.timeline.host_time.set_reference(tsc);
    }

    /// Gives the clock of the guest with this VMCS, or with `None` of every other guest.
    ///
    /// For a guest that has none, the offset is learnt from the running estimate of the time.
    pub fn set_guest_clock(&mut self, vmcs: Option<u64>, clock: GuestClock) {
        self.timeline.host_time.set_guest_clock(vmcs, clock);
    }

    /// Decodes the next slice, giving `sink` each run that ends in it.
    pub fn feed(&mut self, bytes: &[u8], sink: impl FnMut(Run)) {
        self.packets.feed_to(bytes, &mut Feed { timeline: &mut self.timeline, sink });
    }

    /// Ends the open run at the last known time.
    ///
    /// More of the stream may be fed after this. The next run then starts at its first timestamp.
    pub fn finish(&mut self, mut sink: impl FnMut(Run)) {
        self.timeline.pause(&mut sink);
    }

    /// Says that bytes were lost here. The open run ends, and decoding resumes at the next PSB.
    pub fn mark_gap(&mut self, mut sink: impl FnMut(Run)) {
        self.timeline.pause(&mut sink);
        self.timeline.forget(&mut sink);
        self.packets.mark_gap();
    }

    /// What has been seen so far.
    pub fn counts(&self) -> &Counts {
        self.packets.counts()
    }
}

struct Feed<'a, F> {
    timeline: &'a mut Timeline,
    sink: F,
}

impl<F: FnMut(Run)> Consumer for Feed<'_, F> {
    #[inline]
    fn packet(&mut self, _offset: u64, packet: Packet) {
        self.timeline.apply(packet, &mut self.sink);
    }

    fn lost_sync(&mut self) {
        self.timeline.forget(&mut self.sink);
    }

    #[inline]
    fn skim(&mut self, bytes: &[u8], counts: &mut Counts) -> usize {
        let mut used = 0;
        while !self.timeline.awaits_mtc() {
            used += skim(&bytes[used..], &mut self.timeline.stopwatch.ticks, counts);
            // A guest that exits often has so many that each is worth keeping from the general parser.
            let Some(Packet::Pip { cr3, non_root }) = pip(&bytes[used..]) else { break };
            counts.record(Kind::Pip, 1);
            self.timeline.enter(cr3, non_root, &mut self.sink);
            used += PIP_LENGTH;
        }
        used
    }
}
