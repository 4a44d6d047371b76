//! The processes that exist. The events come from a guest, so every collection has a limit.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::{Event, Mapping};

const MAX_PROCESSES: usize = 200_000;
const MAX_MAPPINGS: usize = 2048;
const MAX_NAME: usize = 64;
/// A process still runs for a while after perf reports its exit, and its other threads may go on.
const EXITED_BUT_KEPT: usize = 4096;

/// A process as it was at some moment.
#[derive(Clone, Debug, Default)]
pub struct Process {
    /// Unlike its PID, this is never reused.
    pub serial: u64,
    /// Changes with its name or its mappings, and is never reused either.
    pub version: u64,
    pub pid: u32,
    pub name: Arc<str>,
    mappings: Vec<Arc<Mapping>>,
}

impl Process {
    /// Perf does not report unmapping, so the latest mapping of an address is the true one.
    pub fn mapping_of(&self, address: u64) -> Option<&Mapping> {
        self.mappings.iter().rev().map(Arc::as_ref).find(|mapping| mapping.holds(address))
    }
}

#[derive(Default)]
pub struct Processes {
    by_pid: HashMap<u32, Arc<Process>>,
    exited: VecDeque<(u32, u64)>,
    last_version: u64,
}

impl Processes {
    /// One that has not been heard of has no mappings, and a name only if it is the idle task.
    pub fn get(&mut self, pid: u32) -> Arc<Process> {
        self.by_pid.get(&pid).cloned().unwrap_or_else(|| {
            let name = if pid == 0 { "idle" } else { "unknown" }.into();
            self.store(Process { pid, name, ..Process::default() })
        })
    }

    fn store(&mut self, mut process: Process) -> Arc<Process> {
        self.last_version += 1;
        process.version = self.last_version;
        if process.serial == 0 {
            process.serial = process.version;
        }
        let process = Arc::new(process);
        if self.by_pid.len() < MAX_PROCESSES || self.by_pid.contains_key(&process.pid) {
            self.by_pid.insert(process.pid, process.clone());
        }
        process
    }

    /// Returns the process that it made or changed.
    pub fn apply(&mut self, event: Event) -> Option<Arc<Process>> {
        let changed = match event {
            Event::Forked { pid, parent } => {
                Process { pid, serial: 0, ..(*self.get(parent)).clone() }
            }
            Event::Named { pid, name, by_exec } => {
                let process = self.get(pid);
                let mappings = if by_exec { Vec::new() } else { process.mappings.clone() };
                Process {
                    name: name.chars().take(MAX_NAME).collect::<String>().into(),
                    mappings,
                    ..*process
                }
            }
            Event::Mapped { pid, mapping } => {
                let mut process = (*self.get(pid)).clone();
                process
                    .mappings
                    .retain(|old| (old.start, old.length) != (mapping.start, mapping.length));
                if process.mappings.len() == MAX_MAPPINGS {
                    // The first ones are the program and its libraries.
                    process.mappings.remove(MAX_MAPPINGS / 2);
                }
                process.mappings.push(mapping.into());
                process
            }
            Event::Exited { pid } => {
                self.retire(pid);
                return None;
            }
            Event::Runs { .. } => return None,
        };
        Some(self.store(changed))
    }

    fn retire(&mut self, pid: u32) {
        self.exited.extend(self.by_pid.get(&pid).map(|process| (pid, process.serial)));
        if self.exited.len() > EXITED_BUT_KEPT
            && let Some((pid, serial)) = self.exited.pop_front()
            && self.by_pid.get(&pid).is_some_and(|process| process.serial == serial)
        {
            self.by_pid.remove(&pid);
        }
    }
}
