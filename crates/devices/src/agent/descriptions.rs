//! Passes the guest's descriptions of its processes on to those who listen.

use agent::protocol::Subscription;
use guest_processes::{Update, host_time};

pub type UpdateSink = Box<dyn Fn(&Update) + Send>;

#[derive(Clone, Copy)]
pub enum Listener {
    Profile,
    Energy,
}

#[derive(Default)]
pub struct Descriptions {
    /// Indexed by [`Listener`].
    sinks: [Option<UpdateSink>; 2],
    subscription: Option<Subscription>,
}

impl Descriptions {
    pub fn set_sink(&mut self, listener: Listener, sink: Option<UpdateSink>) {
        self.sinks[listener as usize] = sink;
        let wants_symbols = self.sinks[Listener::Profile as usize].is_some();
        // The time serves as an ID that differs from that of a VMM which the guest was saved in.
        let subscription = Subscription { id: host_time(), wants_symbols };
        self.subscription = self.sinks.iter().any(Option::is_some).then_some(subscription);
    }

    /// Returns the current subscription and the host's time.
    pub fn receive(
        &self,
        answered: Option<Subscription>,
        updates: &[Update],
    ) -> (Option<Subscription>, u64) {
        for update in updates.iter().filter(|_| answered == self.subscription) {
            self.sinks.iter().flatten().for_each(|sink| sink(update));
        }
        (self.subscription, host_time())
    }
}
