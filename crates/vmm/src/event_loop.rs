//! The main thread's wait for all of its descriptors.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use event_manager::{
    EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberId, SubscriberOps,
};
use vmm_error::{Context, Result};

const ACTION: &str = "wait for events";

struct Watch {
    /// A duplicate, as epoll cannot be told to forget a descriptor that its owner has closed.
    _descriptor: OwnedFd,
    is_ready: bool,
    /// Epoll refuses regular files and `/dev/null`, which never block.
    is_always_ready: bool,
}

impl MutEventSubscriber for Watch {
    fn process(&mut self, _: Events, _: &mut EventOps) {
        self.is_ready = true;
    }

    fn init(&mut self, _: &mut EventOps) {}
}

/// Each `Source` names one descriptor.
pub struct EventLoop<Source> {
    manager: EventManager<Watch>,
    watched: BTreeMap<Source, SubscriberId>,
}

impl<Source: Copy + Ord> EventLoop<Source> {
    pub fn new() -> Result<Self> {
        Ok(Self { manager: EventManager::new().cannot(ACTION)?, watched: BTreeMap::new() })
    }

    /// Call this when a source may have come to name another descriptor.
    pub fn forget_descriptors(&mut self) {
        self.retain(|_| false);
    }

    fn retain(&mut self, keeps: impl Fn(&Source) -> bool) {
        self.watched
            .retain(|source, id| keeps(source) || self.manager.remove_subscriber(*id).is_err());
    }

    fn add(&mut self, source: Source, descriptor: BorrowedFd) -> Result<()> {
        let descriptor = descriptor.try_clone_to_owned().cannot(ACTION)?;
        let events = Events::new(&descriptor, EventSet::IN);
        let id = self.manager.add_subscriber(Watch {
            _descriptor: descriptor,
            is_ready: false,
            is_always_ready: false,
        });
        self.watched.insert(source, id);
        match self.manager.event_ops(id).and_then(|mut ops| ops.add(events)) {
            Err(event_manager::Error::Epoll(error)) if error.errno() == libc::EPERM => {
                self.manager.subscriber_mut(id).map(|watch| watch.is_always_ready = true)
            }
            added => added,
        }
        .cannot(ACTION)
    }

    /// Returns, in order, those of the wanted sources that can be read by the deadline.
    pub fn wait(
        &mut self,
        wanted: &[(Source, BorrowedFd)],
        deadline: Instant,
    ) -> Result<Vec<Source>> {
        self.retain(|source| wanted.iter().any(|(other, _)| other == source));
        // The wait is rounded up, or its last millisecond would be spent spinning.
        let mut timeout =
            deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        for &(source, descriptor) in wanted {
            if !self.watched.contains_key(&source) {
                self.add(source, descriptor)?;
            }
            if self.manager.subscriber_mut(self.watched[&source]).cannot(ACTION)?.is_always_ready {
                timeout = Duration::ZERO;
            }
        }
        self.manager
            .run_with_timeout(timeout.as_millis().try_into().unwrap_or(i32::MAX))
            .cannot(ACTION)?;

        let mut is_ready = |id| {
            let watch = self.manager.subscriber_mut(id);
            watch.is_ok_and(|watch| std::mem::take(&mut watch.is_ready) || watch.is_always_ready)
        };
        Ok(self
            .watched
            .iter()
            .filter(|&(_, &id)| is_ready(id))
            .map(|(&source, _)| source)
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Write, pipe};
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn only_wanted_sources_are_reported_and_a_regular_file_always_is() {
        let (mut events, file) = (EventLoop::new().unwrap(), tempfile::tempfile().unwrap());
        let (reader, mut writer) = pipe().unwrap();
        let both = [("pipe", reader.as_fd()), ("file", file.as_fd())];
        assert_eq!(events.wait(&both, Instant::now()).unwrap(), ["file"]);
        writer.write_all(b"x").unwrap();
        assert_eq!(events.wait(&both, Instant::now()).unwrap(), ["file", "pipe"]);
        assert_eq!(events.wait(&both[1..], Instant::now()).unwrap(), ["file"]);
    }
}
