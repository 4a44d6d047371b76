//! Starts the threads that serve a guest.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use devices::{ExitEvent, ExitReason};
use nix::unistd::{Pid, gettid};
use vmm_error::{Context, Error, Result};

use crate::seccomp::Filter;

/// Returns the thread's ID too. If the body fails or panics, that ends the VM.
pub fn spawn(
    name: String,
    exit: &Arc<ExitEvent>,
    filter: &Filter,
    body: impl FnOnce(&ExitEvent) -> Result<()> + Send + 'static,
) -> Result<(JoinHandle<()>, Pid)> {
    let (exit, filter, (send_id, receive_id)) = (exit.clone(), filter.clone(), mpsc::channel());
    let bug = Error::new(format!("the thread {name} panicked")).try_this("report this as a bug");
    let guarded = move || {
        let _ = send_id.send(gettid());
        let filtered = AssertUnwindSafe(|| filter.apply().and_then(|()| body(&exit)));
        if let Err(error) = catch_unwind(filtered).unwrap_or(Err(bug)) {
            exit.request(ExitReason::Failed(error));
        }
    };
    let handle = thread::Builder::new().name(name).spawn(guarded).cannot("start a thread")?;
    Ok((handle, receive_id.recv().cannot("start a thread")?))
}
