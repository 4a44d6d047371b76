//! The API's socket and its connections, none of which is ever waited for.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::http::{Request, Response, Status};
use crate::error::{Context, Result};
use crate::socket::Listener;

/// Past this, the oldest makes room.
const MAX_CONNECTIONS: usize = 64;
/// From a connection's start or its last response, to the end of its next request.
const PATIENCE: Duration = Duration::from_secs(5);
const LISTENER: u64 = 0;

struct Connection {
    stream: UnixStream,
    unparsed: Vec<u8>,
    deadline: Instant,
}

pub struct Server {
    listener: Listener,
    events: Epoll,
    /// From the oldest.
    connections: BTreeMap<u64, Connection>,
    last_id: u64,
}

impl Server {
    pub fn bind(path: &Path) -> Result<Self> {
        let listener = Listener::bind(path, "the API")?;
        let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).cannot("serve the API")?;
        (events.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER)))
            .cannot("serve the API")?;
        Ok(Self { listener, events, connections: BTreeMap::new(), last_id: LISTENER })
    }

    /// Becomes readable when there is something to [serve](Self::serve).
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.events.0.as_fd()
    }

    /// Answers the requests that have arrived, until one has an outcome. Call it every second too.
    pub fn serve<T>(
        &mut self,
        mut answer: impl FnMut(&Request) -> (Response, Option<T>),
    ) -> Option<T> {
        // Taken now, so that a slow answer does not count against the other clients.
        let now = Instant::now();
        let mut ready = [EpollEvent::empty(); MAX_CONNECTIONS + 1];
        let count = self.events.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
        for id in ready[..count].iter().map(EpollEvent::data) {
            let mut outcome = None;
            if id == LISTENER {
                // It fails if the client has gone already.
                let _ = self.accept();
            } else if self
                .connections
                .get_mut(&id)
                .is_some_and(|connection| connection.advance(&mut answer, &mut outcome).is_none())
            {
                self.connections.remove(&id);
            }
            if outcome.is_some() {
                return outcome;
            }
        }
        self.connections.retain(|_, connection| connection.is_in_time(now));
        None
    }

    fn accept(&mut self) -> io::Result<()> {
        let stream = self.listener.accept()?;
        stream.set_nonblocking(true)?;
        if self.connections.len() == MAX_CONNECTIONS {
            self.connections.pop_first();
        }
        self.last_id += 1;
        self.events.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, self.last_id))?;
        let connection =
            Connection { stream, unparsed: Vec::new(), deadline: Instant::now() + PATIENCE };
        self.connections.insert(self.last_id, connection);
        Ok(())
    }
}

impl Connection {
    /// Returns `None` if the connection is to end.
    fn advance<T>(
        &mut self,
        answer: &mut impl FnMut(&Request) -> (Response, Option<T>),
        outcome: &mut Option<T>,
    ) -> Option<()> {
        let mut bytes = [0; 4096];
        let length = self.stream.read(&mut bytes).ok().filter(|&length| length > 0)?;
        self.unparsed.extend(&bytes[..length]);
        loop {
            let request = match Request::take_from(&mut self.unparsed) {
                Ok(Some(request)) => request,
                Ok(None) => return Some(()),
                Err(refusal) => return self.send(&refusal).and(None),
            };
            let response;
            (response, *outcome) = answer(&request);
            self.deadline = Instant::now() + PATIENCE;
            self.send(&response).filter(|()| !request.is_last)?;
            if outcome.is_some() {
                return Some(());
            }
        }
    }

    /// A response fits in the socket's buffer, unless the client has stopped reading.
    fn send(&mut self, response: &Response) -> Option<()> {
        self.stream.write_all(&response.encode()).ok()
    }

    fn is_in_time(&mut self, now: Instant) -> bool {
        if now > self.deadline && !self.unparsed.is_empty() {
            let remedy = format!("send each request within {} s", PATIENCE.as_secs());
            self.send(&Response::refusal(
                Status::RequestTimeout,
                "the request has stalled",
                &remedy,
            ));
        }
        now <= self.deadline
    }
}
