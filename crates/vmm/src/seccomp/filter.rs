//! Installs a thread's filter, and reports a call that it stops.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use libc::*;
use seccompiler::{BpfProgram, SeccompAction};
use vmm_error::{Context, OWN_FAILURE, Remedy, Result};
use vmm_sys_util::signal::register_signal_handler;

use super::paths::write_only_to;
use super::rules::{Role, Rules};
use crate::config::{Config, Seccomp, VmConfig};

#[derive(Clone)]
pub struct Filter {
    program: Option<Arc<BpfProgram>>,
    /// The only folders that a share's thread may change.
    writable: Option<Vec<PathBuf>>,
}

impl Filter {
    pub fn new(role: Role, config: &Config, vm: &VmConfig) -> Result<Self> {
        let otherwise = match config.seccomp {
            Seccomp::On => SeccompAction::Trap,
            Seccomp::Log => SeccompAction::Log,
            Seccomp::Off => return Ok(Self { program: None, writable: None }),
        };
        register_signal_handler(SIGSYS, report_and_exit).cannot("catch SIGSYS")?;
        // Further arenas read files in /proc and /sys, at moments of their own choosing.
        #[cfg(target_env = "gnu")]
        // SAFETY: it only sets a parameter.
        unsafe {
            mallopt(M_ARENA_MAX, 1)
        };

        let rules = Rules::of(role, config, vm);
        let writable = vm.in_place().filter(|_| matches!(role, Role::Share)).map(|place| {
            place
                .shares()
                .filter(|(_, _, readonly)| !readonly)
                .map(|share| share.1.into())
                .collect()
        });
        Ok(Self {
            program: Some(rules.compile(otherwise).cannot("build a seccomp filter")?.into()),
            writable,
        })
    }

    /// Binds this thread, for good.
    pub fn apply(&self) -> Result<()> {
        self.writable
            .as_deref()
            .map(write_only_to)
            .transpose()
            .cannot("confine a share")
            .or_try("--seccomp false")?;
        let applied =
            self.program.as_ref().map_or(Ok(()), |program| seccompiler::apply_filter(program));
        applied.cannot("install a seccomp filter").or_try("--seccomp false")
    }
}

extern "C" fn report_and_exit(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    /// The offset of `si_syscall`, which the libc crate does not name.
    const CALL_OFFSET: usize = 24;

    let mut message = std::io::Cursor::new([0; 160]);
    // SAFETY: the kernel passes a whole `siginfo_t`, and both calls are async-signal-safe.
    unsafe {
        let call = info.byte_add(CALL_OFFSET).cast::<c_int>().read();
        let _ = writeln!(
            message,
            "error: the seccomp filter stopped system call {call}\n  try: report this as a bug; --seccomp log lets it pass"
        );
        write(
            STDERR_FILENO,
            message.get_ref().as_ptr().cast(),
            message.position().try_into().unwrap_or(0),
        );
        _exit(OWN_FAILURE.into());
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::{env, fs};

    use super::*;

    /// The filter outlasts a thread's work, so this one gets a thread of its own.
    #[test]
    fn no_spelling_of_a_path_needs_a_call_that_the_filters_lack() {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(".", folder.path().join("link")).unwrap();
        let command = crate::config::Command {
            copy_out: vec!["x".into()],
            ..crate::config::Command::new("", [""; 0])
        };
        let profile = Some(observe::Profile::new("p"));
        let config = Config { command: Some(command), profile, ..Config::default() };
        for role in [Role::Main { qemu: None }, Role::Vcpu, Role::QemuVcpu] {
            let filter = Filter::new(role, &config, &config.vm_config()).unwrap();
            let use_paths = || {
                filter.apply().unwrap();
                for spelling in ["a", "a/", "a/.", "./a//", "a/../a", "link/a/", "a/b/.."] {
                    let path = folder.path().join(spelling);
                    fs::create_dir_all(folder.path().join("a/b")).unwrap();
                    let real = fs::canonicalize(&path).unwrap();
                    assert!(real.is_dir() && !path.is_symlink() && env::current_dir().is_ok());
                    tempfile::NamedTempFile::new_in(&path)
                        .unwrap()
                        .persist(path.join("f"))
                        .unwrap();
                    assert_eq!(fs::read_dir(&path).unwrap().count(), 2);
                    fs::remove_file(path.join("f")).unwrap();
                    fs::remove_dir(real.join("b")).unwrap();
                }
            };
            std::thread::scope(|scope| scope.spawn(use_paths).join().unwrap());
        }
    }

    /// The test runs itself again, since the filter ends the process.
    #[test]
    fn device_thread_that_opens_a_file_ends_the_process_with_a_message() {
        const IN_CHILD: &str = "SECCOMP_TEST_CHILD";
        if env::var_os(IN_CHILD).is_some() {
            let config = Config::default();
            Filter::new(Role::Device, &config, &config.vm_config()).unwrap().apply().unwrap();
            fs::File::open("/dev/null").unwrap();
            return;
        }
        let name = "seccomp::filter::tests::device_thread_that_opens_a_file_ends_the_process_with_a_message";
        let child = Command::new(env::current_exe().unwrap())
            .arg(name)
            .env(IN_CHILD, "1")
            .output()
            .unwrap();
        assert_eq!(child.status.code(), Some(OWN_FAILURE.into()));
        let open = if cfg!(target_env = "musl") { SYS_open } else { SYS_openat };
        assert!(String::from_utf8_lossy(&child.stderr).contains(&format!("system call {open}\n")));
    }
}
