//! Describes the guest's processes to whoever on the host listens: a profile, or an energy meter.

use std::convert::Infallible;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use guest_processes::{Update, Watcher};
use nix::sys::signal::SigSet;

use vmm_error::{Context, Error, Remedy};

use crate::link::{Link, NEEDS};
use crate::protocol::{MAX_CHUNK, Reply, Request, Subscription};

const INTERVAL: Duration = Duration::from_millis(100);
const INTERVAL_UNHEARD: Duration = Duration::from_secs(1);

struct Describer {
    link: Link,
    subscription: Option<Subscription>,
    watcher: Option<Watcher>,
}

/// Returns the host's subscription and its time.
fn ask_host(link: &mut Link) -> io::Result<(Option<Subscription>, u64)> {
    match link.call(&Request::Describe(None, Vec::new()))? {
        Reply::Described { subscription, host_time } => Ok((subscription, host_time)),
        other => Err(io::Error::other(format!("the VMM replied {other:?}"))),
    }
}

impl Describer {
    fn new(link: Link) -> Self {
        Self { link, subscription: None, watcher: None }
    }

    /// Tells any listeners what is new.
    fn catch_up(&mut self) -> io::Result<()> {
        let (subscription, _) = ask_host(&mut self.link)?;
        if std::mem::replace(&mut self.subscription, subscription) != subscription {
            self.watcher = None;
            match subscription.map(|wanted| Watcher::new(wanted.wants_symbols)).transpose() {
                Ok(watcher) => self.watcher = watcher,
                Err(error) => {
                    return self.send(vec![Update::Failed(format!("perf_event_open: {error}"))]);
                }
            }
        }
        let Some(watcher) = &mut self.watcher else { return Ok(()) };
        let updates = watcher.collect(|| Ok(ask_host(&mut self.link)?.1))?;
        self.send(updates)
    }

    fn send(&mut self, updates: Vec<Update>) -> io::Result<()> {
        let (mut batch, mut size, mut scratch) = (Vec::new(), 0, [0; MAX_CHUNK]);
        for update in updates {
            let Ok(encoded) = postcard::to_slice(&update, &mut scratch) else { continue };
            if size + encoded.len() > MAX_CHUNK {
                self.link
                    .call(&Request::Describe(self.subscription, std::mem::take(&mut batch)))?;
                size = 0;
            }
            size += encoded.len();
            batch.push(update);
        }
        self.link.call(&Request::Describe(self.subscription, batch)).map(drop)
    }
}

/// Gives the host's profiles and energy logs the names and mappings of this guest's processes, for
/// ever. It needs root, and costs one VM exit a second while the host does not listen.
pub fn describe_this_guest() -> Result<Infallible, Error> {
    const ACTION: &str = "describe this guest's processes";
    let mut describer = Describer::new(Link::open_in_our_guest(ACTION)?);
    loop {
        describer.catch_up().cannot(ACTION).or_try(NEEDS)?;
        thread::sleep(if describer.watcher.is_some() { INTERVAL } else { INTERVAL_UNHEARD });
    }
}

/// A describer on a thread of a command's init. It starts only once the host listens.
#[derive(Default)]
pub struct Background {
    /// Each order is the end of a channel, which the thread drops when it has caught up.
    orders: Option<Sender<Sender<()>>>,
    /// A translated guest does a tenth of the work in the same time, and each round costs it ten times more.
    pub is_translated: bool,
}

impl Background {
    pub fn catch_up(&mut self) -> io::Result<()> {
        if self.orders.is_none() {
            self.orders =
                Some(Self::spawn(if self.is_translated { 10 * INTERVAL } else { INTERVAL })?);
        }
        self.finish();
        Ok(())
    }

    /// Waits until the host has heard of all that has happened, if it listens.
    pub fn finish(&self) {
        let (order, done) = mpsc::channel();
        if self.orders.as_ref().is_some_and(|orders| orders.send(order).is_ok()) {
            let _ = done.recv();
        }
    }

    fn spawn(interval: Duration) -> io::Result<Sender<Sender<()>>> {
        let (mut describer, (orders, inbox)) = (Describer::new(Link::open()?), mpsc::channel());
        thread::Builder::new().spawn(move || {
            // Otherwise this thread could swallow the SIGCHLD that init waits for.
            SigSet::all().thread_block()?;
            loop {
                let patience = if describer.watcher.is_some() { interval } else { Duration::MAX };
                let _order = match inbox.recv_timeout(patience) {
                    Err(RecvTimeoutError::Disconnected) => return io::Result::Ok(()),
                    order => order,
                };
                if let Err(error) = describer.catch_up() {
                    return describer.send(vec![Update::Failed(error.to_string())]);
                }
            }
        })?;
        Ok(orders)
    }
}
