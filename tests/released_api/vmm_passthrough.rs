//! Users of `vmm-passthrough`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::OsString;
use std::fmt::{Debug, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use vmm_passthrough::{
    Command, Config, Delegation, Diagnosis, Disk, Ending, Energy, Error, Net, Profile, Restore,
    Seccomp, Serial, Tracer,
};

fn serve_as_guest_init() {
    vmm_passthrough::serve_as_guest_init();
}

fn command_type(value: &Command) {
    let Command { program, args, copy, copy_out, .. } = value;
    let _: &OsString = program;
    let _: &Vec<OsString> = args;
    let _: &Vec<PathBuf> = copy;
    let _: &Vec<PathBuf> = copy_out;
    fn is(_: &(impl Clone + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn command_new(program: impl Into<OsString>, args: impl IntoIterator<Item: Into<OsString>>) {
    let _: Command = Command::new(program, args);
}

fn config_type(value: &Config) {
    let Config {
        kernel,
        initramfs,
        cmdline,
        cpus,
        affinity,
        memory,
        disks,
        nets,
        rng,
        test_devices,
        serial,
        pmu,
        pmu_scope,
        pmu_lbr,
        pmu_filter,
        stats,
        profile,
        energy,
        command,
        restore,
        api_socket,
        seccomp,
        seccomp_on_caller,
        ..
    } = value;
    let _: &Option<PathBuf> = kernel;
    let _: &Option<PathBuf> = initramfs;
    let _: &String = cmdline;
    let _: &Option<u32> = cpus;
    let _: &BTreeMap<u32, Vec<usize>> = affinity;
    let _: &Option<u64> = memory;
    let _: &Vec<Disk> = disks;
    let _: &Vec<Net> = nets;
    let _: &Option<PathBuf> = rng;
    let _: &bool = test_devices;
    let _: &Option<Serial> = serial;
    let _: &Option<vpmu_core::Request> = pmu;
    let _: &Option<vpmu_core::Scope> = pmu_scope;
    let _: &Option<bool> = pmu_lbr;
    let _: &Option<vpmu_core::EventFilter> = pmu_filter;
    let _: &Option<PathBuf> = stats;
    let _: &Option<Profile> = profile;
    let _: &Option<Energy> = energy;
    let _: &Option<Command> = command;
    let _: &Option<Restore> = restore;
    let _: &Option<PathBuf> = api_socket;
    let _: &Seccomp = seccomp;
    let _: &bool = seccomp_on_caller;
    fn is(_: &(impl Clone + Default + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn delegation_type(value: &Delegation) {
    match value {
        Delegation::Interpretation | Delegation::Full => {}
        _ => unreachable!(),
    }
    fn is(
        _: &(
             impl Copy
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn disk_type(value: &Disk) {
    let Disk { path, readonly, .. } = value;
    let _: &PathBuf = path;
    let _: &bool = readonly;
    fn is(
        _: &(
             impl Clone
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn disk_new(path: impl Into<PathBuf>) {
    let _: Disk = Disk::new(path);
}

fn energy_type(value: &Energy) {
    let Energy { tracer, out, interval, vm, idle_watts, tells_guest, .. } = value;
    let _: &Tracer = tracer;
    let _: &Option<PathBuf> = out;
    let _: &Duration = interval;
    let _: &Option<String> = vm;
    let _: &Option<f64> = idle_watts;
    let _: &bool = tells_guest;
    fn is(
        _: &(impl Clone + Default + PartialEq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe),
    ) {
    }
    is(value);
}

fn net_type(value: &Net) {
    let Net { tap, mac, .. } = value;
    let _: &String = tap;
    let _: &Option<[u8; 6]> = mac;
    fn is(
        _: &(
             impl Clone
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn net_new(tap: impl Into<String>) {
    let _: Net = Net::new(tap);
}

fn profile_type(value: &Profile) {
    let Profile { folder, period, delegation, .. } = value;
    let _: &PathBuf = folder;
    let _: &u64 = period;
    let _: &Option<Delegation> = delegation;
    fn is(_: &(impl Clone + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn profile_new(folder: impl Into<PathBuf>) {
    let _: Profile = Profile::new(folder);
}

fn restore_type(value: &Restore) {
    let Restore { folder, resume, .. } = value;
    let _: &PathBuf = folder;
    let _: &bool = resume;
    fn is(_: &(impl Clone + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn restore_new(folder: impl Into<PathBuf>) {
    let _: Restore = Restore::new(folder);
}

fn restore_from_url(url: &str) {
    let _: Result<Restore, Error> = Restore::from_url(url);
}

fn seccomp_type(value: &Seccomp) {
    match value {
        Seccomp::On | Seccomp::Log | Seccomp::Off => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Copy + Default + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn serial_type(value: &Serial) {
    match value {
        Serial::File(f0) => {
            let _: &PathBuf = f0;
        }
        Serial::Socket(f0) => {
            let _: &PathBuf = f0;
        }
        Serial::Tty | Serial::Null | Serial::Off => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Clone + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn tracer_type(value: &Tracer) {
    match value {
        Tracer::Auto | Tracer::Cr3 | Tracer::Pt => {}
        _ => unreachable!(),
    }
    fn is(
        _: &(
             impl Copy
             + Eq
             + Send
             + Sync
             + Serialize
             + DeserializeOwned
             + Debug
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn describe_this_guest() {
    let _: Result<Infallible, Error> = vmm_passthrough::describe_this_guest();
}

fn diagnosis_type(value: &Diagnosis) {
    fn is(_: &(impl Send + Sync + Serialize + Debug + Display + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn diagnosis_of_this_host() {
    let _: Diagnosis = Diagnosis::of_this_host();
}

fn ending_type(value: &Ending) {
    match value {
        Ending::Exited(f0) => {
            let _: &u8 = f0;
        }
        Ending::Signalled(f0) => {
            let _: &u8 = f0;
        }
        Ending::PoweredOff | Ending::Rebooted | Ending::Quit => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Copy + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn ending_exit_status(this: Ending) {
    let _: u8 = Ending::exit_status(this);
}

fn joules_of_this_guest() {
    let _: Result<f64, Error> = vmm_passthrough::joules_of_this_guest();
}

fn error_type(value: &Error) {
    fn is(
        _: &(
             impl From<vm_profile::Error>
             + From<vpmu_core::Error>
             + Send
             + Sync
             + std::error::Error
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn error_remedy(this: &Error) {
    let _: Option<&str> = Error::remedy(this);
}

fn error_exit_status(this: &Error) {
    let _: u8 = Error::exit_status(this);
}

fn run(config: &Config, notify: impl FnMut(&str)) {
    let _: Result<Ending, Error> = vmm_passthrough::run(config, notify);
}
