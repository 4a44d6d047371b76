//! Locks that outlast a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A thread that panics ends the VM, and the others must still be able to wind down.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
