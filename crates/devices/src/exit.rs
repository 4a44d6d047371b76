//! How any thread ends the VM.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use vmm_error::{Error, Result};
use vmm_sys_util::eventfd::EventFd;

use crate::interrupt::new_event;
use crate::sync::lock;

/// What stopped the vCPUs.
#[derive(Debug)]
pub enum ExitReason {
    PowerOff,
    Reset,
    /// The command or the test devices gave this status.
    Exited(u8),
    /// The user asked, at the terminal or through the API.
    Quit,
    Signalled(u8),
    TripleFault,
    /// Every vCPU sleeps with interrupts off.
    Halted,
    /// The guest's init did not report in time.
    BootTimedOut,
    Failed(Error),
}

/// Holds the first reason to end the VM. Its descriptor wakes the main thread.
pub struct ExitEvent {
    is_requested: AtomicBool,
    reason: Mutex<Option<ExitReason>>,
    wakeup: EventFd,
}

impl ExitEvent {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Self { is_requested: false.into(), reason: None.into(), wakeup: new_event()? }.into())
    }

    pub fn request(&self, reason: ExitReason) {
        let mut first = lock(&self.reason);
        if !self.is_requested.swap(true, Ordering::AcqRel) {
            *first = Some(reason);
        }
        self.wake_main_thread();
    }

    pub fn is_requested(&self) -> bool {
        self.is_requested.load(Ordering::Acquire)
    }

    pub fn take_reason(&self) -> Option<ExitReason> {
        lock(&self.reason).take()
    }

    /// A device also calls this when it has made room for input.
    pub fn wake_main_thread(&self) {
        // The write fails only if the counter is full, and then the main thread is awake.
        let _ = self.wakeup.write(1);
    }

    pub fn acknowledge_wakeup(&self) {
        let _ = self.wakeup.read();
    }
}

impl AsFd for ExitEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self.wakeup` keeps the descriptor open for as long as the borrow.
        unsafe { BorrowedFd::borrow_raw(self.wakeup.as_raw_fd()) }
    }
}
