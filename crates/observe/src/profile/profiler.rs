//! Opens the samplers of a VM's threads, and drains those that no vCPU does.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use devices::agent::{AgentPort, Listener};
use guest_processes::executable_mappings;
use nix::unistd::{Pid, gettid};
use vm_profile::format::{Code, Setting, Source};
use vm_profile::record::{ExitTracepoint, Method, Recorder, ThreadSampler};
use vmm_error::{Context, Remedy, Result};
use vmm_sys_util::signal::SIGRTMIN;
use vpmu_core::{Mode, Owner, Scope};

use super::plan::{HostsPmu, plan};
use super::translated::{TimedThread, TranslatedSampler};
use super::vcpu::VcpuSampler;
use crate::config::{Delegation, Profile};
use crate::descriptors;
use crate::target::{Target, TranslatedTarget, VcpuObserver};

pub struct Profiler {
    pub delegation: Delegation,
    /// The mode that the guest's PMU must have for the length of the profile.
    pub pmu_mode: Mode,
    pub notice: Option<String>,
    source: Source,
    recorder: Arc<Recorder>,
    /// The samplers of the threads that run no vCPU.
    samplers: Vec<ThreadSampler>,
    timed_threads: Vec<TimedThread>,
    agent: Arc<AgentPort>,
}

/// Creates the profile's files, and has the guest's agent fill those that are for it.
fn start_recorder(
    profile: &Profile,
    setting: Setting,
    agent: &AgentPort,
    kernel: Option<&Path>,
) -> Result<Arc<Recorder>> {
    let setting = Setting {
        period: profile.period,
        has_hosts_files: agent.command().is_some(),
        guest_kernel: kernel.and_then(|kernel| Some(path::absolute(kernel).ok()?.to_str()?.into())),
        ..setting
    };
    let recorder = Recorder::create(&profile.folder, setting, awaits_command(agent));
    let recorder = Arc::new(recorder.in_field("destination_url")?);
    let listener = recorder.clone();
    agent
        .set_sink(Listener::Profile, Some(Box::new(move |update| listener.add_from_guest(update))));
    Ok(recorder)
}

fn awaits_command(agent: &AgentPort) -> bool {
    agent.command().is_some_and(|command| !command.has_started())
}

/// Opens the events of each thread, the vCPUs' first, and completes the setting with them.
fn open_samplers(
    target: &Target,
    method: Method,
    setting: &mut Setting,
) -> Result<Vec<ThreadSampler>> {
    let vcpus =
        target.vcpu_threads.iter().enumerate().map(|(index, &id)| (format!("vcpu{index}"), id));
    let threads = vcpus.chain(target.device_threads.clone()).chain([("main".into(), gettid())]);

    let mut tracepoint = ExitTracepoint::find();
    let mut samplers = Vec::new();
    for (index, (name, id)) in (0..).zip(threads) {
        let mut sampler = ThreadSampler::open(id.as_raw(), index, method)?;
        if target.vcpu_threads.contains(&id) {
            sampler.interrupt_with(id.as_raw(), SIGRTMIN())?;
            tracepoint = tracepoint
                .and_then(|found| sampler.sample_exits(id.as_raw(), index, &found).map(|()| found));
        }
        setting.threads.push(name);
        samplers.push(sampler);
    }
    match tracepoint {
        Ok(tracepoint) => setting.exit_names = tracepoint.names,
        Err(error) if descriptors::ran_out(&error) => {
            return Err(error).cannot("sample the VM's exits");
        }
        Err(error) => setting.notes.push(format!(
            "VM exits are missing, as the tracepoint kvm:kvm_exit gave: {error}; record as root, with tracefs mounted"
        )),
    }
    Ok(samplers)
}

impl Profiler {
    /// Returns an observer for each vCPU too. `runs_perf` says that the command is `perf record`.
    pub fn start(
        profile: &Profile,
        target: &Target,
        runs_perf: bool,
    ) -> Result<(Self, Vec<Box<dyn VcpuObserver>>)> {
        profile.validate()?;
        let Target { agent, host_pmu, pmu_mode, pmu_scope, tsc_khz, .. } = *target;
        let samples_itself = pmu_mode.is_passthrough() && runs_perf;
        let usual = if samples_itself { Delegation::Full } else { Delegation::Interpretation };
        let host =
            HostsPmu { is_shared: host_pmu.owner == Owner::Shared, is_hybrid: host_pmu.cpu.hybrid };
        let plan = plan(profile.delegation.unwrap_or(usual), pmu_mode, pmu_scope, host);
        let (period, is_full) = (profile.period, plan.delegation == Delegation::Full);

        let method = Method { source: plan.source, period, tsc_khz, includes_guest: !is_full }
            .that_works()?;
        let mut setting = Setting {
            source: method.source,
            tsc_khz,
            is_fully_delegated: is_full,
            has_domain_scope: pmu_scope == Scope::Domain,
            vmm_mappings: executable_mappings("self"),
            exit_period: ExitTracepoint::PERIOD,
            ..Setting::default()
        };
        let mut of_vcpus = open_samplers(target, method, &mut setting)?;
        let samplers = of_vcpus.split_off(target.vcpu_threads.len());
        let recorder = start_recorder(profile, setting, agent, target.kernel)?;

        let observer = |(index, events)| -> Box<dyn VcpuObserver> {
            let (recorder, memory) = (recorder.clone(), target.memory.clone());
            Box::new(VcpuSampler {
                index,
                events,
                recorder,
                memory,
                has_syscall_entry: false.into(),
                was_sampled: false,
            })
        };
        let observers = (0..).zip(of_vcpus).map(observer).collect();
        let profiler = Self {
            delegation: plan.delegation,
            pmu_mode: plan.mode,
            notice: plan.notice,
            source: method.source,
            recorder,
            samplers,
            timed_threads: Vec::new(),
            agent: agent.clone(),
        };
        Ok((profiler, observers))
    }

    /// The plugin must have been told to sample. What it sends goes to the sampler.
    pub fn start_translated(
        profile: &Profile,
        target: &TranslatedTarget,
    ) -> Result<(Self, TranslatedSampler)> {
        profile.validate()?;
        let mut mappings = executable_mappings(&target.qemu.to_string());
        mappings.retain(|mapping| !mapping.path.as_os_str().is_empty());
        let mut setting = Setting {
            source: Source::Translator,
            tsc_khz: target.tsc_khz,
            threads: (0..target.vcpus).map(|index| format!("vcpu{index}")).collect(),
            vmm_mappings: mappings.clone(),
            ..Setting::default()
        };
        let of_qemu = (
            "qemu".into(),
            Code::Translator(None),
            target.qemu,
            Pid::from_raw(target.qemu.cast_signed()),
        );
        let of_vmm = (target.vmm_threads.iter().cloned().chain([("main".into(), gettid())]))
            .map(|(name, thread)| (name, Code::Vmm, std::process::id(), thread));
        let mut timed_threads = Vec::new();
        for (index, (name, code, process, thread)) in (target.vcpus..).zip(of_vmm.chain([of_qemu]))
        {
            setting.threads.push(name);
            timed_threads.push(TimedThread::new(index, code, process, thread));
        }
        let recorder = start_recorder(profile, setting, target.agent, target.kernel)?;
        let sampler = TranslatedSampler {
            recorder: recorder.clone(),
            memory: target.memory.clone(),
            mappings,
        };
        let profiler = Self {
            delegation: Delegation::Interpretation,
            pmu_mode: target.pmu_mode,
            notice: None,
            source: Source::Translator,
            recorder,
            samplers: Vec::new(),
            timed_threads,
            agent: target.agent.clone(),
        };
        Ok((profiler, sampler))
    }

    /// Call this whenever the command may have started, so that the profile begins with it.
    pub fn follow_command(&mut self) {
        if !awaits_command(&self.agent) {
            let unread = self.timed_threads.iter_mut().filter(|thread| !thread.has_been_read());
            unread.for_each(|thread| thread.read(&self.recorder));
        }
    }

    pub fn source(&self) -> &'static str {
        if self.source == Source::Pmu { "pmu" } else { "timer" }
    }

    /// One becomes readable when it is time to [drain](Self::drain). Do so every second too.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.samplers.iter().map(AsFd::as_fd)
    }

    pub fn drain(&mut self) {
        for sampler in &mut self.samplers {
            sampler.drain(&self.recorder, || None);
        }
        let begun = self.timed_threads.iter_mut().filter(|thread| thread.has_been_read());
        begun.for_each(|thread| thread.read(&self.recorder));
        self.recorder.flush();
    }

    /// Keeps those of a command's results that are recordings, if the guest samples itself.
    pub fn adopt_recordings(&self, results: &[PathBuf]) {
        if self.delegation == Delegation::Full {
            results.iter().enumerate().for_each(|(index, path)| self.recorder.adopt(path, index));
        }
    }

    pub fn finish(mut self) -> Result<()> {
        self.agent.set_sink(Listener::Profile, None);
        self.drain();
        Ok(self.recorder.finish()?)
    }
}
