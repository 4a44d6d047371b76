//! The system calls that each kind of thread needs.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};
use vpmu_core::{Mode, Request, Scope, Thread};

use super::ioctls::*;
use crate::config::{Config, Serial, VmConfig};

/// Memory, locks, messages, and the end of the thread.
const EVERY_THREAD: &[c_long] = &[
    SYS_brk,
    SYS_munmap,
    SYS_mremap,
    SYS_madvise,
    SYS_futex,
    SYS_sched_yield,
    SYS_clock_gettime,
    SYS_write,
    SYS_close,
    SYS_rt_sigprocmask,
    SYS_rt_sigreturn,
    SYS_sigaltstack,
    SYS_restart_syscall,
    SYS_gettid,
    SYS_exit,
    SYS_exit_group,
];
const SERVING_QUEUES: &[c_long] = &[SYS_preadv2, SYS_pwritev2, SYS_fdatasync, SYS_read];
const USING_SOCKETS: &[c_long] = &[SYS_sendto, SYS_recvfrom];
/// Talking to passt, and reading its last words.
const USING_PASST: &[c_long] = &[SYS_sendto, SYS_recvfrom, SYS_pread64];
const USING_VHOST_USER: &[c_long] = &[SYS_sendmsg, SYS_recvmsg, SYS_poll];
/// What a guest's requests to a share come down to, beside [`USING_PATHS`].
const SERVING_FILES: &[c_long] = &[
    SYS_dup,
    SYS_fallocate,
    SYS_fchmod,
    SYS_fchmodat,
    SYS_fchownat,
    SYS_fstatfs,
    SYS_ftruncate,
    SYS_linkat,
    SYS_mkdirat,
    SYS_mknodat,
    SYS_name_to_handle_at,
    SYS_pread64,
    SYS_preadv,
    SYS_pwrite64,
    SYS_pwritev,
    SYS_renameat2,
    SYS_symlinkat,
    SYS_utimensat,
];
/// All that the C library and `std::fs` make of a path, whatever its spelling. For example,
/// `realpath` checks access after a trailing slash, and `getcwd` reads folders if the path is long.
const USING_PATHS: &[c_long] = &[
    SYS_openat,
    SYS_open,
    SYS_statx,
    SYS_newfstatat,
    SYS_fstat,
    SYS_access,
    SYS_faccessat,
    SYS_faccessat2,
    SYS_readlink,
    SYS_readlinkat,
    SYS_getcwd,
    SYS_getdents64,
    SYS_lseek,
    SYS_mkdir,
    SYS_rmdir,
    SYS_rename,
    SYS_renameat,
    SYS_unlink,
    SYS_unlinkat,
    SYS_getrandom,
    SYS_fsync,
];
/// Events, input, statistics, and stopping the other threads and the terminal's guardian.
const SUPERVISING: &[c_long] = &[
    SYS_epoll_ctl,
    SYS_epoll_wait,
    SYS_poll,
    SYS_read,
    SYS_pread64,
    SYS_getpgrp,
    SYS_getpid,
    SYS_clock_nanosleep,
    SYS_wait4,
];
/// Starting threads and the terminal's guardian, and opening devices and the console's socket.
const CREATING_VMS: &[c_long] = &[
    SYS_clone,
    SYS_clone3,
    SYS_rseq,
    SYS_set_robust_list,
    SYS_set_tid_address,
    SYS_prctl,
    SYS_arch_prctl,
    SYS_seccomp,
    SYS_rt_sigaction,
    SYS_sched_getaffinity,
    SYS_sched_setaffinity,
    SYS_eventfd2,
    SYS_epoll_create1,
    SYS_fcntl,
    SYS_flock,
    SYS_uname,
    SYS_getuid,
    SYS_pipe,
    SYS_pipe2,
    SYS_dup2,
    SYS_close_range,
    SYS_bind,
    SYS_listen,
    SYS_connect,
    SYS_fchmod,
    SYS_memfd_create,
    SYS_ftruncate,
];
/// For each call that glibc makes, those that musl makes in its place.
const MUSL_SUBSTITUTES: &[(c_long, &[c_long])] = &[
    (SYS_epoll_wait, &[SYS_epoll_pwait]),
    (SYS_clone, &[SYS_fork]),
    (SYS_clock_nanosleep, &[SYS_nanosleep]),
    (SYS_preadv2, &[SYS_preadv, SYS_readv]),
    (SYS_pwritev2, &[SYS_pwritev, SYS_writev]),
    (SYS_statx, &[SYS_stat, SYS_lstat, SYS_fstat]),
];
const F_SETSIG: c_int = 10;
const F_SETOWN_EX: c_int = 15;

const PAUSING_AND_SAVING_A_VCPU: &[u64] = &[
    KVM_NMI,
    KVM_KVMCLOCK_CTRL,
    KVM_GET_LAPIC,
    KVM_GET_CPUID2,
    KVM_GET_VCPU_EVENTS,
    KVM_GET_DEBUGREGS,
    KVM_GET_TSC_KHZ,
    KVM_GET_XSAVE,
    KVM_GET_XSAVE2,
    KVM_GET_XCRS,
];

#[derive(Clone, Copy)]
pub enum Role {
    /// `qemu` is the process that runs the guest, unless KVM does.
    Main {
        qemu: Option<u32>,
    },
    Vcpu,
    /// The thread that serves one of QEMU's vCPUs.
    QemuVcpu,
    QemuInterrupts,
    Device,
    /// The thread of a file system that a daemon serves.
    FsDaemon,
    /// The thread that serves a folder.
    Share,
}

type Case = (u8, SeccompCmpOp, u64);

/// For each call, the cases of its arguments that are allowed, or `None` if all are.
#[derive(Default)]
pub struct Rules(BTreeMap<i64, Option<Vec<Case>>>);

fn number(constant: c_int) -> u64 {
    constant.cast_unsigned().into()
}

impl Rules {
    fn allow(&mut self, calls: &[c_long]) {
        let in_musl = MUSL_SUBSTITUTES
            .iter()
            .filter(|(call, _)| cfg!(target_env = "musl") && calls.contains(call))
            .flat_map(|(_, substitutes)| *substitutes);
        self.0.extend(calls.iter().chain(in_musl).map(|&call| (call, None)));
    }

    fn allow_if(&mut self, call: c_long, argument: u8, comparison: SeccompCmpOp, value: u64) {
        if let Some(cases) = self.0.entry(call).or_insert(Some(Vec::new())) {
            cases.push((argument, comparison, value));
        }
    }

    /// A request is an unsigned long in glibc and an int in musl, and the kernel reads 32 bits of it.
    fn allow_ioctls(&mut self, requests: impl IntoIterator<Item = impl Into<i128>>) {
        for request in requests {
            let request = (request.into() & 0xffff_ffff).try_into().expect("it has 32 bits");
            self.allow_if(SYS_ioctl, 1, Eq, request);
        }
    }

    fn allow_numbered(&mut self, requests: &[u64]) {
        requests
            .iter()
            .for_each(|&request| self.allow_if(SYS_ioctl, 1, MaskedEq(TYPE_AND_NUMBER), request));
    }

    fn allow_fcntls(&mut self, commands: &[c_int]) {
        commands.iter().for_each(|&command| self.allow_if(SYS_fcntl, 1, Eq, number(command)));
    }

    fn allow_pmu(&mut self, thread: Thread) {
        self.allow_ioctls(vpmu_core::ioctls(thread).iter().map(|ioctl| ioctl.request));
    }

    pub fn of(role: Role, options: &Config, vm: &VmConfig) -> Self {
        let mut rules = Self::default();
        rules.allow(EVERY_THREAD);
        for call in [SYS_mmap, SYS_mprotect] {
            rules.allow_if(call, 2, MaskedEq(number(PROT_EXEC)), 0);
        }
        // A debug build checks each descriptor that it closes, and musl sets close-on-exec again on
        // each that it opens.
        rules.allow_fcntls(if cfg!(target_env = "musl") {
            &[F_GETFD, F_SETFD]
        } else {
            &[F_GETFD]
        });
        match role {
            Role::Device => {
                rules.allow(&[SYS_epoll_wait]);
                rules.allow_serving_queues(vm);
            }
            Role::FsDaemon => {
                rules.allow(&[USING_VHOST_USER, &[SYS_epoll_wait, SYS_read]].concat())
            }
            Role::Share => rules
                .allow(&[SERVING_QUEUES, USING_PATHS, SERVING_FILES, &[SYS_epoll_wait]].concat()),
            Role::Vcpu => rules.allow_running_a_vcpu(options, vm),
            Role::QemuVcpu => {
                rules.allow(USING_SOCKETS);
                rules.allow_serving_the_bus(vm);
            }
            Role::QemuInterrupts => {
                rules.allow(&[USING_SOCKETS, &[SYS_epoll_wait, SYS_read]].concat())
            }
            Role::Main { qemu } => {
                rules.allow_supervising(options, vm);
                qemu.inspect(|&process| rules.allow_if(SYS_kill, 0, Eq, process.into()));
            }
        }
        rules
    }

    fn allow_serving_queues(&mut self, vm: &VmConfig) {
        self.allow(SERVING_QUEUES);
        if vm.has_user_network() {
            self.allow(USING_PASST);
        }
    }

    fn allow_serving_the_bus(&mut self, vm: &VmConfig) {
        self.allow(&[SYS_poll]);
        if vm.pmu.scope == Scope::Domain {
            self.allow_serving_queues(vm);
        }
        // A write to a device's status register settles its features, or resets it.
        if !vm.net.is_empty() {
            self.allow_ioctls([TUNSETOFFLOAD]);
        }
        if !vm.fs.is_empty() {
            self.allow(USING_VHOST_USER);
        }
        // A command that runs in place sends its kernel's symbols.
        if !vm.copy_out().is_empty() || vm.in_place().is_some() {
            self.allow(USING_PATHS);
        }
    }

    fn allow_running_a_vcpu(&mut self, options: &Config, vm: &VmConfig) {
        self.allow_serving_the_bus(vm);
        self.allow_numbered(&[KVM_RUN, KVM_GET_REGS, KVM_GET_MP_STATE]);
        if options.may_profile() {
            self.allow_numbered(&[KVM_GET_SREGS, KVM_GET_MSRS]);
        }
        if options.api_socket.is_some() {
            self.allow_numbered(PAUSING_AND_SAVING_A_VCPU);
        }
        if options.may_meter() || options.restore.is_some() {
            self.allow_pmu(Thread::Vcpu);
        }
    }

    fn allow_supervising(&mut self, options: &Config, vm: &VmConfig) {
        self.allow(SUPERVISING);
        self.allow_fcntls(&[F_DUPFD_CLOEXEC]);
        self.allow_if(SYS_tgkill, 0, Eq, std::process::id().into());
        if cfg!(target_env = "musl") {
            // Musl names the thread alone, so there it is the signal that is limited.
            self.allow_if(SYS_tkill, 1, Eq, number(SIGRTMIN()));
            // Musl's isatty() asks for the window's size.
            self.allow_ioctls([TIOCGWINSZ]);
        }
        self.allow_ioctls([TCGETS, TCGETS2, TIOCGPGRP]);
        // A file that is half copied out when the VM ends must be removed.
        self.allow(&[SYS_unlink]);
        if matches!(options.serial, Some(Serial::Socket(_))) || options.api_socket.is_some() {
            self.allow(&[SYS_accept4, SYS_recvfrom, SYS_sendto, SYS_shutdown]);
        }
        if vm.has_user_network() {
            self.allow(&[SYS_shutdown]);
        }
        if let Some(in_place) = options.in_place() {
            self.allow_ioctls([TCSETS, TCSETS2, TIOCGWINSZ]);
            // The caller goes on to save the counts.
            if in_place.measurement.is_some() {
                self.allow(USING_PATHS);
            }
        }
        // This finds out whether an emulated PMU can have its counters.
        if vm.pmu.mode.0 == Request::Exactly(Mode::Emulated) {
            self.allow(&[SYS_perf_event_open]);
            self.allow_numbered(&[PERF_EVENT_IOC_ID]);
        }
        if options.may_profile() || options.may_meter() {
            self.allow(&[USING_PATHS, &[SYS_perf_event_open]].concat());
            self.allow_fcntls(&[F_SETFL, F_SETSIG, F_SETOWN_EX]);
            self.allow_numbered(&[
                PERF_EVENT_IOC_ENABLE,
                PERF_EVENT_IOC_DISABLE,
                PERF_EVENT_IOC_ID,
            ]);
        }
        if options.api_socket.is_some() {
            // A new thread inherits this filter beneath its own, so it must cover theirs too.
            self.allow(&[CREATING_VMS, SERVING_QUEUES, USING_VHOST_USER].concat());
            self.allow_if(SYS_socket, 0, Eq, number(AF_UNIX));
            self.allow_if(SYS_ioctl, 1, MaskedEq(TYPE), KVMIO);
            self.allow_ioctls([
                FIONBIO,
                TCSETS,
                TCSETS2,
                TUNSETIFF,
                TUNSETVNETHDRSZ,
                TUNSETOFFLOAD,
            ]);
        }
    }

    pub fn compile(self, otherwise: SeccompAction) -> Result<BpfProgram, BackendError> {
        let rule = |(argument, comparison, value)| {
            SeccompRule::new(vec![SeccompCondition::new(
                argument,
                SeccompCmpArgLen::Dword,
                comparison,
                value,
            )?])
        };
        let mut compiled = BTreeMap::new();
        for (call, cases) in self.0 {
            compiled.insert(call, cases.into_iter().flatten().map(rule).collect::<Result<_, _>>()?);
        }
        SeccompFilter::new(compiled, otherwise, SeccompAction::Allow, TargetArch::x86_64)?
            .try_into()
    }
}
