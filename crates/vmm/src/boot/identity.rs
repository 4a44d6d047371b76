//! The files in which programs look up users and hosts.

use std::env;

use nix::unistd::{gethostname, getuid};

/// The host's name, if it is one that these files can hold.
pub fn host_name() -> String {
    let is_plain = |name: &String| {
        !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let name = gethostname().ok().and_then(|name| name.into_string().ok());
    name.filter(is_plain).unwrap_or("localhost".into())
}

/// Each path with its contents. The command runs as root, but its environment names the caller.
pub fn files() -> Vec<(String, Vec<u8>)> {
    let field = |name| env::var(name).ok().filter(|value| !value.contains([':', '\n']));
    let home = field("HOME").unwrap_or("/".into());
    let mut users = vec![("root".to_owned(), 0), ("nobody".into(), 65534)];
    let caller = field("USER").filter(|name| users.iter().all(|(other, _)| other != name));
    users.extend(caller.map(|name| (name, getuid().as_raw())));
    let passwd = users.iter().map(|(name, id)| format!("{name}:x:{id}:{id}::{home}:/bin/sh\n"));
    let groups = users.iter().map(|(name, id)| format!("{name}:x:{id}:\n"));
    [
        ("passwd", passwd.collect()),
        ("group", groups.collect()),
        ("hosts", format!("127.0.0.1 localhost {}\n::1 localhost\n", host_name())),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
    ]
    .map(|(name, contents): (_, String)| (format!("/etc/{name}"), contents.into_bytes()))
    .into()
}
