//! The API's socket and its connections, none of which is ever waited for.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use vmm_error::Result;

use super::http::{Request, Response, Status};
use crate::socket::Listener;

/// Past this many connections, the oldest makes room.
const MAX_CONNECTIONS: usize = 64;
/// The time from a connection's start or its last response to the end of its next request.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ApiSource {
    Connection(u64),
    Listener,
}

struct Connection {
    stream: UnixStream,
    unparsed: Vec<u8>,
    deadline: Instant,
}

pub struct Server {
    listener: Listener,
    /// Keyed by the order in which they were accepted.
    connections: BTreeMap<u64, Connection>,
    accepted: u64,
}

impl Server {
    pub fn bind(path: &Path) -> Result<Self> {
        Ok(Self {
            listener: Listener::bind(path, "the API")?,
            connections: BTreeMap::new(),
            accepted: 0,
        })
    }

    pub fn sources(&self) -> impl Iterator<Item = (ApiSource, BorrowedFd<'_>)> {
        let connections = self.connections.iter();
        (connections
            .map(|(&id, connection)| (ApiSource::Connection(id), connection.stream.as_fd())))
        .chain([(ApiSource::Listener, self.listener.as_fd())])
    }

    pub fn handle(&mut self, source: ApiSource, answer: impl FnMut(&Request) -> Response) {
        match source {
            // Accepting fails if the client has gone already.
            ApiSource::Listener => _ = self.accept(),
            ApiSource::Connection(id) => {
                if self
                    .connections
                    .get_mut(&id)
                    .and_then(|connection| connection.advance(answer))
                    .is_none()
                {
                    self.connections.remove(&id);
                }
            }
        }
    }

    /// Call this at least once a second.
    pub fn drop_stalled(&mut self, now: Instant) {
        self.connections.retain(|_, connection| connection.is_in_time(now));
    }

    fn accept(&mut self) -> io::Result<()> {
        let stream = self.listener.accept()?;
        stream.set_nonblocking(true)?;
        if self.connections.len() == MAX_CONNECTIONS {
            self.connections.pop_first();
        }
        self.accepted += 1;
        let connection =
            Connection { stream, unparsed: Vec::new(), deadline: Instant::now() + PATIENCE };
        self.connections.insert(self.accepted, connection);
        Ok(())
    }
}

impl Connection {
    /// Answers the requests that have arrived. Returns `None` if the connection is to end.
    fn advance(&mut self, mut answer: impl FnMut(&Request) -> Response) -> Option<()> {
        let mut bytes = [0; 4096];
        let length = self.stream.read(&mut bytes).ok().filter(|&length| length > 0)?;
        self.unparsed.extend(&bytes[..length]);
        loop {
            let request = match Request::take_from(&mut self.unparsed) {
                Ok(Some(request)) => request,
                Ok(None) => return Some(()),
                Err(refusal) => return self.send(&refusal).and(None),
            };
            let response = answer(&request);
            self.deadline = Instant::now() + PATIENCE;
            self.send(&response).filter(|()| !request.is_last)?;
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
