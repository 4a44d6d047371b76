//! Takes a VM from its configuration to its end.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use vpmu_core::{HostPmu, Statistics};

use crate::boot::{self, Initramfs, Kernel, Payload};
use crate::command::{self, CopyOut, Mailbox};
use crate::devices::{Console, Devices, Uart, power};
use crate::ending::{Evidence, Finish};
use crate::error::{Context, Error, Remedy, Result};
use crate::sink::Sink;
use crate::supervisor::{Input, Signals, Supervisor};
use crate::terminal::{Escape, HOW_TO_QUIT, RawMode};
use crate::vcpu::Vcpus;
use crate::vm::{Vm, open_kvm};
use crate::{Config, Ending, Serial};

/// Linux would call the lack of PCI fatal, and that line would pass for the cause of a later failure.
const WITHOUT_PCI: &str = "pci=off initcall_blacklist=pci_arch_init";

/// Boots a VM and waits for it to end.
///
/// `notify` gets each one-line notice for the user, such as which kernel was found. While the VM
/// runs, SIGHUP, SIGINT, SIGQUIT and SIGTERM are taken from the calling thread, and `SIGRTMIN` is
/// used to stop vCPUs.
pub fn run(config: &Config, mut notify: impl FnMut(&str)) -> std::result::Result<Ending, Error> {
    // The supervisor and the end of the run may both find the same thing to say.
    let mut last_notice = String::new();
    let mut notify = |notice: &str| {
        if std::mem::replace(&mut last_notice, notice.into()) != notice {
            notify(notice);
        }
    };
    config.validate()?;
    let kvm = open_kvm()?;
    let plan = HostPmu::probe(&kvm)?.plan(config.pmu)?.with_scope(config.pmu_scope)?;
    let plan = if config.pmu_lbr { plan.with_lbr()? } else { plan };
    let copy_out = config
        .command
        .as_ref()
        .map(|command| CopyOut::new(&command.copy_out, config.memory))
        .transpose()?;
    let payload = prepare_payload(config, copy_out.as_ref(), &mut notify)?;
    plan.notice().map(&mut notify);

    let has_keyboard = config.command.is_none() && *config.console() == Serial::Tty;
    let raw_mode = if has_keyboard {
        RawMode::enter().cannot("set the terminal up").or_try("--serial file=FILE")?
    } else {
        None
    };
    let input = match &raw_mode {
        Some(_) => Input::Keyboard(Escape::default()),
        None if has_keyboard => Input::Console,
        None if config.command.is_some() => Input::Command,
        None => Input::Nobody,
    };

    let mut vm = Vm::new(&kvm, &plan, config.memory)?;
    if let Some(filter) = &config.pmu_filter {
        vm.pmu.set_filter(&vm.fd, filter)?;
    }
    let entry = payload.load(&vm.memory)?;
    let vcpu_fds = vm.create_vcpus(&kvm, config.cpus)?;
    boot::long_mode::enter(&vcpu_fds[0], entry).cannot("set the boot vCPU's registers")?;
    let finish = Arc::new(Finish::new().cannot("create an event")?);
    let devices = Arc::new(create_devices(config, &vm, copy_out, &finish)?);
    let stats_file =
        config.stats.as_deref().map(|path| create_output(path, "--stats")).transpose()?;
    raw_mode.as_ref().inspect(|_| notify(HOW_TO_QUIT));

    let signals = Signals::catch().cannot("catch signals")?;
    let mut vcpus = Vcpus::new(&finish)?;
    for (index, vcpu) in (0..).zip(vcpu_fds) {
        vcpus.start(vcpu, config.affinity.get(&index).cloned(), &devices)?;
    }
    let stop = Supervisor {
        finish: &finish,
        signals: &signals,
        devices: &devices,
        vcpus: &vcpus,
        pmu: &vm.pmu,
        notify: &mut notify,
        input,
    }
    .run()?;
    drop(vcpus);
    drop(raw_mode);

    let statistics = vm.pmu.statistics()?;
    statistics.warning().as_deref().map(&mut notify);
    let saved = stats_file.map_or(Ok(()), |file| save_statistics(&statistics, file));
    let ending = stop.explain(&Evidence {
        console: devices.console.as_ref().map(Console::recent_output).unwrap_or_default(),
        panicked: power::reset_was_for_a_panic(&vm.memory),
        ran_command: config.command.is_some(),
    })?;
    saved.map(|()| ending)
}

/// Everything that can be refused before a VM exists.
fn prepare_payload(
    config: &Config,
    copy_out: Option<&CopyOut>,
    notify: &mut impl FnMut(&str),
) -> Result<Payload> {
    let (kernel, whose) = match &config.kernel {
        Some(path) => (Kernel::open(path)?, None),
        None => boot::find_kernel().map(|(kernel, whose)| (kernel, Some(whose)))?,
    };
    let packed = config
        .command
        .as_ref()
        .zip(copy_out)
        .map(|(command, copy_out)| command::pack(command, copy_out.roots()))
        .transpose()?;

    let mut arguments = vec![power::KERNEL_ARGUMENTS.to_owned(), WITHOUT_PCI.into()];
    let mut uarts = Vec::new();
    if *config.console() != Serial::Off {
        arguments.push("console=ttyS0".into());
        uarts.push(Uart::CONSOLE);
    }
    if packed.is_some() {
        arguments.push(command::kernel_arguments());
        uarts.push(Uart::DOORBELL);
    }
    arguments.push(config.cmdline.clone());

    let payload = Payload {
        kernel,
        initramfs: Initramfs::new(config.initramfs.as_deref(), packed)?,
        cmdline: arguments.join(" ").trim_end().to_owned(),
        cpus: config.cpus,
        uarts,
        memory_size: config.memory,
    };
    payload.check()?;
    whose.inspect(|whose| {
        notify(&format!("using {whose} kernel, {}", payload.kernel.path.display()))
    });
    Ok(payload)
}

fn create_devices(
    config: &Config,
    vm: &Vm,
    copy_out: Option<CopyOut>,
    finish: &Arc<Finish>,
) -> Result<Devices> {
    let output = match config.console() {
        Serial::Tty if config.command.is_some() => {
            Some(Sink::duplicate(io::stderr(), finish).cannot("use standard error")?)
        }
        Serial::Tty => Some(Sink::duplicate(io::stdout(), finish).cannot("use standard output")?),
        Serial::File(path) => Some(Sink::new(create_output(path, "--serial file=")?, finish)),
        Serial::Null | Serial::Off => None,
    };
    Ok(Devices {
        console: (*config.console() != Serial::Off)
            .then(|| Console::new(&vm.fd, output, finish))
            .transpose()?,
        mailbox: copy_out
            .map(|copy_out| Mailbox::new(&vm.fd, &vm.memory, copy_out, finish))
            .transpose()?,
    })
}

fn create_output(path: &Path, option: &str) -> Result<File> {
    File::create(path)
        .cannot(format_args!("create {path:?}"))
        .or_try(&format!("give {option} a path in a folder that you can write to"))
}

fn save_statistics(statistics: &Statistics, mut file: File) -> Result<()> {
    let json = serde_json::to_string_pretty(statistics).cannot("encode the statistics")?;
    file.write_all((json + "\n").as_bytes())
        .cannot("write the statistics")
        .or_try("make room for the file of --stats")
}
