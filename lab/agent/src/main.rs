//! Runs on the lab's emulated host: takes shell commands from the serial port, and sends back what
//! they print and how they end. With an argument it only opens or closes a window of the profile.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result};
use lab_agent::Message;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{self, BaudRate, SetArg};

const PORT: &str = "/dev/ttyS1";

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("open-profile") => _ = lab_probe::ask(lab_probe::OPEN_PROFILE),
        Some("close-profile") => _ = lab_probe::ask(lab_probe::CLOSE_PROFILE),
        _ => serve()?,
    }
    Ok(())
}

fn serve() -> Result<()> {
    // The agent must answer pings however busy the command keeps the host.
    let priority = libc::sched_param { sched_priority: 1 };
    // SAFETY: the call only reads `priority`.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, &priority) };

    let port = open_port().context(PORT)?;
    let is_seeded = lab_probe::ask(lab_probe::IS_SEEDED) == 1;
    let sender = Mutex::new(&port);
    let send = |message: Message| {
        let port = sender.lock().expect("senders do not panic");
        message.write_to(*port)?;
        if is_seeded && matches!(message, Message::Ready | Message::Exited(_)) {
            termios::tcdrain(*port)?;
            lab_probe::ask(lab_probe::PAUSE);
        }
        Ok(())
    };
    send(Message::Ready)?;
    thread::scope(|scope| {
        loop {
            match Message::read_from(&port)? {
                Message::Run(command) => drop(scope.spawn(move || {
                    // The end of process 1 panics the kernel, which is how the lab hears of it.
                    if let Err(error) = run(OsStr::from_bytes(&command), &send) {
                        eprintln!("lab-agent: {error:#}");
                        std::process::exit(1);
                    }
                })),
                other => send(other)?,
            }
        }
    })
}

fn open_port() -> Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    let port = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(PORT)?;
    let mut settings = termios::tcgetattr(&port)?;
    termios::cfmakeraw(&mut settings);
    // Lockdep keeps interrupts off for so long that the port would overrun at full speed.
    let has_lockdep = std::fs::exists("/proc/lockdep")?;
    let speed = if has_lockdep { BaudRate::B4800 } else { BaudRate::B115200 };
    termios::cfsetspeed(&mut settings, speed)?;
    termios::tcsetattr(&port, SetArg::TCSANOW, &settings)?;
    Ok(port)
}

fn run(command: &OsStr, send: &impl Fn(Message) -> io::Result<()>) -> Result<()> {
    let mut shell = Command::new("/bin/busybox")
        .args(["sh".as_ref(), "-c".as_ref(), command])
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let stream = |pipe: Option<OwnedFd>, wrap: fn(Vec<u8>) -> Message| {
        pipe.map(|pipe| (File::from(pipe), wrap))
    };
    let mut streams: Vec<_> = stream(shell.stdout.take().map(Into::into), Message::Stdout)
        .into_iter()
        .chain(stream(shell.stderr.take().map(Into::into), Message::Stderr))
        .collect();

    // The end of the pipes is not the end of the command: a background job may hold them open.
    let (ended, end_signal) = io::pipe()?;
    let waiter = thread::spawn(move || {
        let _closed_on_return = end_signal;
        shell.wait()
    });
    let mut buffer = vec![0; 64 * 1024];
    let mut running = true;
    while running {
        let descriptors = streams.iter().map(|(pipe, _)| pipe.as_fd()).chain([ended.as_fd()]);
        let mut polled: Vec<_> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        poll(&mut polled, PollTimeout::NONE)?;
        let mut ready: Vec<bool> = polled.iter().map(|fd| fd.any() == Some(true)).collect();
        running = ready.pop() == Some(false);
        // The buffer is as large as a pipe, so one read after the end takes all that is left.
        for index in (0..ready.len()).rev().filter(|&index| ready[index]) {
            let (pipe, wrap) = &mut streams[index];
            match pipe.read(&mut buffer)? {
                0 => drop(streams.remove(index)),
                len => send(wrap(buffer[..len].to_vec()))?,
            }
        }
    }
    let status = waiter.join().expect("waiting does not panic")?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(send(Message::Exited(code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX)))?)
}
