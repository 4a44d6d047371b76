//! A booted lab host that runs shell commands.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use lab_agent::{MAX_PAYLOAD, Message};
use nix::fcntl::OFlag;
use nix::pty;
use nix::sys::termios::{self, SetArg};

use crate::config::replay_hint;
use crate::console::{self, Console};
use crate::emulator::{Emulator, Launch};
use crate::host_kernel::HostKernel;
use crate::profile::{self, Profiler};
use crate::{Config, MAX_CPUS, Profile, Vendor, build, root_image};

/// What a pseudo-terminal takes while nobody reads it.
const TERMINAL_BUFFER: usize = 4095;
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Pings are rare because each one preempts whatever is being measured.
const SILENCE_BEFORE_PING: Duration = Duration::from_secs(30);
/// A hang is judged by pings and not by the time, which also passes while this process stands still.
const UNANSWERED_PINGS_OF_A_HANG: u32 = 2;
const PAUSE_TIMEOUT: Duration = Duration::from_secs(90);

/// What a command printed, and how it ended.
#[derive(Clone, Debug)]
pub struct Output {
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// Its status, as a shell reports it.
    pub status: u8,
}

/// A booted host. Dropping it pulls the plug.
pub struct Machine {
    emulator: Emulator,
    emulator_log: File,
    console: Console,
    port: File,
    /// Reads of a pseudo-terminal fail whenever nobody holds its other end.
    _emulator_end_of_port: File,
    messages: Receiver<io::Result<Message>>,
    timeout: Duration,
    profiler: Option<Profiler>,
    seed: Option<u64>,
    /// Why the host is beyond use.
    failure: Option<String>,
}

impl Machine {
    /// Fetches and builds whatever is missing, and boots the host. Progress goes to stderr.
    pub fn boot(config: &Config) -> Result<Self> {
        ensure!((1..=MAX_CPUS).contains(&config.cpus), "the lab has from 1 to {MAX_CPUS} CPUs");
        ensure!(
            config.vendor.is_bochs() || !config.profile && config.like_hardware.is_none(),
            "this machine counts no instructions, and has no model of real hardware\n  try: --machine intel or zen"
        );
        ensure!(
            config.vendor == Vendor::Intel || config.apicv,
            "only the Intel machine has APICv\n  try: --machine intel"
        );
        let shapes = config.vendor.pmu_shapes();
        ensure!(
            shapes.is_empty() || shapes.contains(&config.pmu_shape.as_str()),
            "this machine's PMU cannot be {:?}\n  try: another --machine, or --pmu-shape {}",
            config.pmu_shape,
            shapes.join("|")
        );
        ensure!(
            config.linux == build::Series::Linux6_12 || !config.exclusive,
            "on Linux 7 the shim always shares the PMU with host perf\n  try: --linux 6.12"
        );
        let image = root_image::with_copied_files(config)?;
        let kernel = HostKernel::of(config)?;
        let tools = config.vendor.fetch_emulator()?;
        let folder = tempfile::tempdir_in(build::cache_folder()?)?;
        let root_size =
            root_image::write(image, config, &kernel, &folder.path().join("root.cpio"))?;

        let step = build::Step::begin(format!("Booting the {:?} lab", config.vendor));
        let (port, emulator_end, agent_tty) = open_port()
            .context("cannot open a pseudo-terminal\n  try: mount devpts on /dev/pts")?;
        let console_path = folder.path().join("console.log");
        fs::write(&console_path, "")?;
        let console = Console::new(File::open(console_path)?);
        let emulator_log = tempfile::tempfile()?;
        let profiler = config.profile.then(|| Profiler::new(config, &kernel)).transpose()?;
        let launch = Launch {
            config,
            kernel: &kernel,
            tools: &tools,
            folder: folder.path(),
            root_size,
            agent_tty: &agent_tty,
            profile: profiler.as_ref().map(Profiler::counts_file),
        };
        let mut machine = Self {
            emulator: launch.start(emulator_log.try_clone()?)?,
            emulator_log,
            console,
            messages: read_in_background(port.try_clone()?),
            port,
            _emulator_end_of_port: emulator_end,
            timeout: config.timeout,
            profiler,
            seed: config.like_hardware,
            failure: None,
        };
        let deadline = Instant::now() + BOOT_TIMEOUT.max(config.timeout / 2);
        if machine.receive(deadline)? != Some(Message::Ready) {
            return Err(machine.fail("the lab's host did not finish booting"));
        }
        machine.pause()?;
        step.finish();
        Ok(machine)
    }

    /// Runs a shell command as root, streaming what it prints, and returns its status.
    ///
    /// It is an error if the host oopses, warns, hangs or goes away, or if the command outlasts
    /// the timeout. The error holds the end of the host's log, and the machine is then beyond use.
    pub fn run(
        &mut self,
        command: &str,
        mut stdout: impl Write,
        mut stderr: impl Write,
    ) -> Result<u8> {
        if let Some(failure) = &self.failure {
            return Err(anyhow!("an earlier command lost this machine: {failure}"));
        }
        ensure!(
            command.len() <= MAX_PAYLOAD,
            "the command is longer than {MAX_PAYLOAD} bytes: --copy a script instead"
        );
        // The start of the command is there before the machine moves, so that a run replays.
        let mut request = Vec::new();
        Message::Run(command.into()).write_to(&mut request)?;
        let (start, rest) = request.split_at(request.len().min(TERMINAL_BUFFER));
        self.port.write_all(start)?;
        self.emulator.set_idle(false)?;
        self.port.write_all(rest)?;
        let started = Instant::now();
        let mut unanswered_pings = 0;
        loop {
            match self.receive(Instant::now() + SILENCE_BEFORE_PING.min(self.timeout))? {
                Some(message) => {
                    unanswered_pings = 0;
                    match message {
                        Message::Stdout(bytes) => {
                            stdout.write_all(&bytes).and_then(|()| stdout.flush())?
                        }
                        Message::Stderr(bytes) => stderr.write_all(&bytes)?,
                        Message::Exited(status) => {
                            self.check_health()?;
                            self.pause()?;
                            return Ok(status);
                        }
                        Message::Ready => return Err(self.fail("the lab's host rebooted")),
                        Message::Ping | Message::Run(_) => {}
                    }
                }
                // A ping would come at another tick in each run.
                None if self.seed.is_some() => {}
                None if unanswered_pings == UNANSWERED_PINGS_OF_A_HANG => {
                    return Err(self.hang()?);
                }
                None => {
                    Message::Ping.write_to(&self.port)?;
                    unanswered_pings += 1;
                }
            }
            if started.elapsed() >= self.timeout {
                let seconds = self.timeout.as_secs();
                return Err(self.fail(&format!(
                    "the command still runs after {seconds} s; --timeout allows more"
                )));
            }
        }
    }

    /// Like [`run`](Self::run), but collects what the command prints.
    pub fn output(&mut self, command: &str) -> Result<Output> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let status = self.run(command, &mut stdout, &mut stderr);
        let [stdout, stderr] =
            [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        match status {
            Ok(status) => Ok(Output { stdout, stderr, status }),
            Err(error) => Err(anyhow!("{error:#}\nthe command had printed:\n{stdout}{stderr}")),
        }
    }

    /// Like [`run`](Self::run), and counts the machine's instructions by symbol. If the command runs
    /// workloads that mark a measured part, the counts are those of the last such part.
    pub fn profile(
        &mut self,
        command: &str,
        stdout: impl Write,
        stderr: impl Write,
    ) -> Result<(u8, Profile)> {
        let status = self.run(&profile::within_window(command), stdout, stderr)?;
        let modules = self.output(profile::LIST_MODULE_SYMBOLS)?.stdout;
        let profiler = self.profiler.as_ref().context("the machine was not booted to profile")?;
        Ok((status, profiler.read(&modules)?))
    }

    /// Freezes the emulator until the next command. A seeded one does that itself, at its own tick.
    fn pause(&mut self) -> Result<()> {
        if self.seed.is_none() {
            return Ok(self.emulator.set_idle(true)?);
        }
        let deadline = Instant::now() + PAUSE_TIMEOUT;
        while !self.emulator.has_paused()? {
            self.check_health()?;
            if Instant::now() >= deadline {
                return Err(self.hang()?);
            }
            thread::sleep(CHECK_INTERVAL / 50);
        }
        Ok(())
    }

    /// The agent's next message, unless the deadline comes first.
    fn receive(&mut self, deadline: Instant) -> Result<Option<Message>> {
        while Instant::now() < deadline {
            match self.messages.recv_timeout(CHECK_INTERVAL) {
                Ok(Ok(message)) => return Ok(Some(message)),
                Ok(Err(error)) => return Err(self.fail(&format!("lost the lab's agent: {error}"))),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(self.fail("lost the lab's agent"));
                }
                Err(RecvTimeoutError::Timeout) => self.check_health()?,
            }
        }
        Ok(None)
    }

    fn check_health(&mut self) -> Result<()> {
        self.console.refresh()?;
        if self.console.trouble().is_some() {
            self.wait_for_rest_of_report()?;
            let first_line = self.console.trouble().unwrap_or_default();
            return Err(self.fail(&format!("the lab's host reported: {first_line}")));
        }
        if let Some(status) = self.emulator.process.try_wait()? {
            let said = self.emulator_said()?;
            return Err(self.fail(&format!("the emulator stopped ({status})\n{said}")));
        }
        Ok(())
    }

    fn emulator_said(&mut self) -> io::Result<String> {
        let mut log = Vec::new();
        self.emulator_log.rewind().and_then(|()| self.emulator_log.read_to_end(&mut log))?;
        Ok(console::last_lines(&log, MAX_CPUS.into()).trim_end().into())
    }

    fn hang(&mut self) -> Result<Error> {
        self.emulator.report_cpus()?;
        thread::sleep(CHECK_INTERVAL);
        let said = self.emulator_said()?;
        Ok(self.fail(&format!("the lab's host hangs\n{said}")))
    }

    fn wait_for_rest_of_report(&mut self) -> io::Result<()> {
        const MAX_WAITS: usize = 20;
        for _ in 0..MAX_WAITS {
            thread::sleep(4 * CHECK_INTERVAL);
            if !self.console.refresh()? {
                break;
            }
        }
        Ok(())
    }

    fn fail(&mut self, cause: &str) -> Error {
        // The cause matters more than a failure to fetch the last lines or to stop the emulator.
        let _ = self.console.refresh();
        let _ = self.emulator.process.kill();
        self.failure = Some(cause.to_owned());
        let hint = self.seed.map(replay_hint).unwrap_or_default();
        anyhow!("{cause}\nthe host's log ends:\n{}{hint}", self.console.tail())
    }
}

/// A raw pseudo-terminal: our end, the emulator's end, and the path of the latter.
fn open_port() -> Result<(File, File, PathBuf)> {
    let ours = pty::posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    pty::grantpt(&ours)?;
    pty::unlockpt(&ours)?;
    let path = PathBuf::from(pty::ptsname_r(&ours)?);
    let theirs = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(&path)?;
    let mut settings = termios::tcgetattr(&theirs)?;
    termios::cfmakeraw(&mut settings);
    termios::tcsetattr(&theirs, SetArg::TCSANOW, &settings)?;
    Ok((OwnedFd::from(ours).into(), theirs, path))
}

/// Reads without pause, because Bochs drops the bytes that a full terminal would not take.
fn read_in_background(port: File) -> Receiver<io::Result<Message>> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut port = BufReader::new(port);
        loop {
            let message = Message::read_from(&mut port);
            let lost = message.is_err();
            if sender.send(message).is_err() || lost {
                return;
            }
        }
    });
    receiver
}
