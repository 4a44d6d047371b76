//! The agent. This runs in the guest.

use std::convert::Infallible;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use guest_processes::{Update, Watcher};
use nix::sys::signal::SigSet;

use super::{Audience, PORT, Reply, Request, SIGNATURE};
use crate::error::{Context, Error, Remedy};
use crate::link::{Link, PAGE_SIZE};

const INTERVAL: Duration = Duration::from_millis(100);
const INTERVAL_UNHEARD: Duration = Duration::from_secs(1);
/// The rest of the page is for the audience.
const MAX_BATCH: usize = PAGE_SIZE - 32;

struct Describer {
    link: Link,
    audience: Option<Audience>,
    watcher: Option<Watcher>,
}

fn send(link: &mut Link, request: &Request) -> io::Result<Reply> {
    let reply = link.call(request).ok().filter(|reply: &Reply| reply.signature == SIGNATURE);
    reply.ok_or_else(|| io::Error::other("this is not a guest of vmm-passthrough"))
}

impl Describer {
    fn open() -> io::Result<Self> {
        Ok(Self { link: Link::open(PORT)?, audience: None, watcher: None })
    }

    /// Tells any listeners what is new.
    fn catch_up(&mut self) -> io::Result<()> {
        let audience = send(&mut self.link, &Request::default())?.audience;
        if std::mem::replace(&mut self.audience, audience) != audience {
            self.watcher = None;
            match audience.map(|audience| Watcher::new(audience.wants_symbols)).transpose() {
                Ok(watcher) => self.watcher = watcher,
                Err(error) => {
                    return self.tell(vec![Update::Failed(format!("perf_event_open: {error}"))]);
                }
            }
        }
        let Some(watcher) = &mut self.watcher else { return Ok(()) };
        let updates =
            watcher.collect(|| Ok(send(&mut self.link, &Request::default())?.host_time))?;
        self.tell(updates)
    }

    fn tell(&mut self, updates: Vec<Update>) -> io::Result<()> {
        let (mut request, mut size) = (Request { audience: self.audience, updates: Vec::new() }, 0);
        let mut scratch = [0; MAX_BATCH];
        for update in updates {
            let Ok(encoded) = postcard::to_slice(&update, &mut scratch) else { continue };
            if size + encoded.len() > MAX_BATCH {
                send(&mut self.link, &request)?;
                (request.updates, size) = (Vec::new(), 0);
            }
            size += encoded.len();
            request.updates.push(update);
        }
        send(&mut self.link, &request).map(drop)
    }
}

/// Gives the host's profiles and energy logs the names and mappings of this guest's processes, for
/// ever. It needs root, and costs one VM exit a second while the host does not listen.
pub fn describe_this_guest() -> Result<Infallible, Error> {
    const ACTION: &str = "describe this guest's processes";
    const REMEDY: &str = "run it as root, on a kernel with the options that docs/usage.md lists";
    crate::boot::check_that_this_is_our_guest(ACTION)?;
    let mut describer = Describer::open().cannot(ACTION).or_try(REMEDY)?;
    loop {
        describer.catch_up().cannot(ACTION).or_try(REMEDY)?;
        thread::sleep(if describer.watcher.is_some() { INTERVAL } else { INTERVAL_UNHEARD });
    }
}

/// The same as a thread of a command's init. It begins, and wakes again, only when asked.
#[derive(Default)]
pub struct Background {
    /// Each order is the end of a channel, which is dropped when it has been carried out.
    orders: Option<Sender<Sender<()>>>,
}

impl Background {
    pub fn catch_up(&mut self) -> io::Result<()> {
        if self.orders.is_none() {
            self.orders = Some(Self::spawn()?);
        }
        self.finish();
        Ok(())
    }

    /// Waits until all so far has been told, if anything is being.
    pub fn finish(&self) {
        let (order, done) = mpsc::channel();
        if self.orders.as_ref().is_some_and(|orders| orders.send(order).is_ok()) {
            let _ = done.recv();
        }
    }

    fn spawn() -> io::Result<Sender<Sender<()>>> {
        let (mut describer, (orders, inbox)) = (Describer::open()?, mpsc::channel());
        thread::Builder::new().spawn(move || {
            // Or it could swallow the SIGCHLD that init waits for.
            SigSet::all().thread_block()?;
            loop {
                let patience = if describer.watcher.is_some() { INTERVAL } else { Duration::MAX };
                let _order = match inbox.recv_timeout(patience) {
                    Err(RecvTimeoutError::Disconnected) => return io::Result::Ok(()),
                    order => order,
                };
                if let Err(error) = describer.catch_up() {
                    return describer.tell(vec![Update::Failed(error.to_string())]);
                }
            }
        })?;
        Ok(orders)
    }
}
