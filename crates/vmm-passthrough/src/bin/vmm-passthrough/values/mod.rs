//! The values of options.

mod cpus;
mod quantities;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use vmm::{Forward, Fs, MacAddress};
use vmm_passthrough::{
    Delegation, Disk, Energy, Hypervisor, Net, Profile, Restore, Seccomp, Serial, Tracer,
};
use vpmu_core::{Event, Request, Scope};

pub use self::cpus::{Cpus, cpus};
use self::quantities::{count, size};
pub use self::quantities::{duration, percent};
use crate::cloud_hypervisor::{self, MAKE_A_TAP, nothing};
use crate::settings::{Result, on_or_off, settings, split_list};

pub fn memory(text: &OsStr) -> Result<u64> {
    let [value] = settings(text, ["size"], cloud_hypervisor::memory)?;
    size(&value.text().unwrap_or_default())
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pmu {
    pub request: Option<Request>,
    pub scope: Option<Scope>,
    pub lbr: Option<bool>,
    pub pebs: Option<bool>,
    pub topdown: Option<bool>,
    pub offcore: Option<bool>,
    pub allow: Option<Vec<Event>>,
    pub deny: Option<Vec<Event>>,
}

impl Pmu {
    /// Joins two `--pmu` options, which may not contradict each other.
    pub fn and(self, other: Self) -> Result<Self> {
        fn one<T: PartialEq>(key: &str, first: Option<T>, second: Option<T>) -> Result<Option<T>> {
            match (first, second) {
                (Some(first), Some(second)) if first != second => {
                    Err(format!("--pmu has two values for {key}=: leave one out"))
                }
                (first, second) => Ok(first.or(second)),
            }
        }
        let both = |lists: [Option<Vec<Event>>; 2]| {
            lists.into_iter().flatten().reduce(|first, second| [first, second].concat())
        };
        Ok(Self {
            request: one("mode", self.request, other.request)?,
            scope: one("scope", self.scope, other.scope)?,
            lbr: one("lbr", self.lbr, other.lbr)?,
            pebs: one("pebs", self.pebs, other.pebs)?,
            topdown: one("topdown", self.topdown, other.topdown)?,
            offcore: one("offcore", self.offcore, other.offcore)?,
            allow: both([self.allow, other.allow]),
            deny: both([self.deny, other.deny]),
        })
    }
}

pub fn pmu(text: &OsStr) -> Result<Pmu> {
    let [mode, scope, lbr, pebs, topdown, offcore, allow, deny] = settings(
        text,
        ["mode", "scope", "lbr", "pebs", "topdown", "offcore", "allow", "deny"],
        nothing,
    )?;
    let scope = match scope.word().as_deref() {
        None => None,
        Some("guest") => Some(Scope::Guest),
        Some("domain") => Some(Scope::Domain),
        Some(other) => return Err(format!("{other:?} is not a scope: use guest or domain")),
    };
    let request = mode.text().map(|mode| mode.parse::<Request>());
    Ok(Pmu {
        request: request.transpose().map_err(|error| error.to_string())?,
        scope,
        lbr: lbr.switch()?,
        pebs: pebs.switch()?,
        topdown: topdown.switch()?,
        offcore: offcore.switch()?,
        allow: allow.word().as_deref().map(events).transpose()?,
        deny: deny.word().as_deref().map(events).transpose()?,
    })
}

fn events(list: &str) -> Result<Vec<Event>> {
    let names = list.trim_start_matches('[').trim_end_matches(']').split([',', ':', '+']);
    names.map(|name| name.trim().parse::<Event>().map_err(|error| error.to_string())).collect()
}

pub fn disk(text: &OsStr) -> Result<Disk> {
    let [path, readonly] = settings(text, ["path", "readonly"], cloud_hypervisor::disk)?;
    let mut disk = Disk::new(path.required_path()?);
    disk.readonly = readonly.switch()?.unwrap_or(false);
    Ok(disk)
}

pub fn net(text: &OsStr) -> Result<Net> {
    let [tap, mac, tcp, udp] = settings(text, ["tap", "mac", "tcp", "udp"], cloud_hypervisor::net)?;
    let [tap, mac] = [tap, mac].map(|setting| setting.text().filter(|text| !text.is_empty()));
    let mut net =
        Net::new(tap.ok_or_else(|| format!("it needs `user`, or a tap's name: {MAKE_A_TAP}"))?);
    let mut ports = Vec::new();
    for (list, is_udp) in [(tcp.text(), false), (udp.text(), true)] {
        for word in list.iter().flat_map(|list| list.trim_matches(['[', ']']).split(',')) {
            ports.push(Forward::parse(word, is_udp).ok_or_else(|| {
                format!(
                    "{word:?} is not a port to forward: write it as 80, 8080:80 or 0.0.0.0:8080:80"
                )
            })?);
        }
    }
    // A tap that is named "user" is spelt tap=user.
    if split_list(text.as_bytes()).next().is_some_and(|first| first.eq_ignore_ascii_case(b"user")) {
        (net.tap, net.user) = (String::new(), Some(ports));
    } else if !ports.is_empty() {
        return Err("only --net user forwards ports".into());
    }
    net.mac = mac.map(|text| text.parse::<MacAddress>()).transpose()?.map(|address| address.0);
    Ok(net)
}

pub fn fs(text: &OsStr) -> Result<Fs> {
    let [tag, socket] = settings(text, ["tag", "socket"], cloud_hypervisor::fs)?;
    let tag = tag.text().filter(|tag| !tag.is_empty()).ok_or("it needs tag=")?;
    Ok(Fs { tag, socket: socket.required_path()? })
}

/// A folder, and whether it is read-only. Only the last comma can begin a setting, as a name may hold any.
pub fn share(text: &OsStr) -> Result<(PathBuf, bool)> {
    let mut parts = text.as_bytes().rsplitn(2, |&letter| letter == b',');
    let (last, path) = (parts.next().unwrap_or_default(), parts.next());
    let last = String::from_utf8_lossy(last).trim().to_ascii_lowercase();
    let readonly = match last.as_str() {
        "ro" | "readonly" => Some(true),
        "rw" => Some(false),
        other => other.strip_prefix("readonly=").and_then(on_or_off),
    };
    let (path, readonly) = path.map(OsStr::from_bytes).zip(readonly).unwrap_or((text, false));
    (!path.is_empty()).then(|| (path.into(), readonly)).ok_or("it needs a folder".into())
}

/// `NAME=VALUE`, or a name alone for this process's value.
pub fn variable(text: &OsStr) -> Result<(OsString, Option<OsString>)> {
    let mut parts = text.as_bytes().splitn(2, |&letter| letter == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty()).ok_or("write it as NAME=VALUE")?;
    Ok((name.into(), parts.next().map(Into::into).or_else(|| std::env::var_os(name))))
}

pub fn rng(text: &OsStr) -> Result<PathBuf> {
    let [source] = settings(text, ["src"], cloud_hypervisor::device)?;
    source.required_path()
}

pub fn api_socket(text: &OsStr) -> Result<PathBuf> {
    let refuse_descriptor = |key: &str, _: &str| {
        (key == "fd").then(|| Err("Cloud Hypervisor's fd= is not supported: use path=".into()))
    };
    let [path] = settings(text, ["path"], refuse_descriptor)?;
    path.required_path()
}

pub fn restore(text: &OsStr) -> Result<Restore> {
    let [url, resume] = settings(text, ["source_url", "resume"], cloud_hypervisor::restore)?;
    let url = url.required_path()?;
    let bytes = url.as_os_str().as_bytes();
    let folder = OsStr::from_bytes(bytes.strip_prefix(b"file://").unwrap_or(bytes));
    if folder.is_empty() || folder.to_string_lossy().contains("://") {
        return Err(format!(
            "{url:?} is not the URL of a folder: write it as source_url=file:///path/to/folder"
        ));
    }
    let mut restore = Restore::new(folder);
    restore.resume = resume.switch()?.unwrap_or(false);
    Ok(restore)
}

pub fn profile(text: &OsStr) -> Result<Profile> {
    let [path, period, delegation] = settings(text, ["path", "period", "delegation"], nothing)?;
    let mut profile = Profile::new(path.required_path()?);
    if let Some(period) = period.word() {
        profile.period =
            count(&period).ok_or_else(|| format!("{period:?} is not a number of cycles"))?;
    }
    profile.delegation = match delegation.word().as_deref() {
        None => None,
        Some("interpretation") => Some(Delegation::Interpretation),
        Some("full") => Some(Delegation::Full),
        Some(other) => {
            return Err(format!("delegation= cannot be {other:?}: use interpretation or full"));
        }
    };
    Ok(profile)
}

pub fn energy(text: &OsStr) -> Result<Energy> {
    let [tracer, out, interval, vm, idle, guest] =
        settings(text, ["tracer", "out", "interval", "vm", "idle", "guest"], nothing)?;
    let mut energy = Energy::default();
    energy.tracer = match tracer.word().as_deref() {
        None | Some("auto" | "on") => Tracer::Auto,
        Some("cr3") => Tracer::Cr3,
        Some("pt") => Tracer::Pt,
        Some(other) => return Err(format!("{other:?} is not a tracer: use cr3, pt or auto")),
    };
    let watts = |text: String| {
        let number = text.trim_end_matches(['w', ' ']);
        number.parse().map_err(|_| format!("{text:?} is not a number of watts"))
    };
    energy.interval = interval.text().as_deref().map_or(Ok(energy.interval), duration)?;
    energy.idle_watts = idle.word().map(watts).transpose()?;
    energy.tells_guest = guest.switch()?.unwrap_or(false);
    (energy.out, energy.vm) = (out.path(), vm.text());
    Ok(energy)
}

pub fn hypervisor(text: &str) -> Result<Hypervisor> {
    match text.trim().to_ascii_lowercase().as_str() {
        "auto" => Ok(Hypervisor::Auto),
        "kvm" => Ok(Hypervisor::Kvm),
        "qemu" => Ok(Hypervisor::Qemu),
        _ => Err("use kvm, qemu or auto".into()),
    }
}

pub fn seccomp(text: &str) -> Result<Seccomp> {
    match on_or_off(text) {
        Some(true) => Ok(Seccomp::On),
        Some(false) => Ok(Seccomp::Off),
        None if text.eq_ignore_ascii_case("log") => Ok(Seccomp::Log),
        None => Err("use true, false or log".into()),
    }
}

pub fn serial(text: &OsStr) -> Result<Serial> {
    let mut parts = text.as_bytes().splitn(2, |&letter| letter == b'=');
    let kind = parts.next().unwrap_or_default().to_ascii_lowercase();
    match (&kind[..], parts.next().map(OsStr::from_bytes)) {
        (b"tty" | b"stdio", None) => Ok(Serial::Tty),
        (b"null", None) => Ok(Serial::Null),
        (b"off" | b"none", None) => Ok(Serial::Off),
        (b"file", Some(path)) if !path.is_empty() => Ok(Serial::File(path.into())),
        (b"socket", Some(path)) if !path.is_empty() => Ok(Serial::Socket(path.into())),
        (b"pty", None) => Err("Cloud Hypervisor's pty is not supported: use socket=FILE, and `socat -,rawer UNIX:FILE`".into()),
        _ => Err("use tty, null, off, file=FILE or socket=FILE".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        for text in [
            "size=512M",
            "size=512m",
            "512MiB",
            "size=512MB",
            "size=0.5G",
            "size=524288k",
            "size=536870912",
            "size=512 Mi",
        ] {
            assert_eq!(memory(text.as_ref()), Ok(512 << 20), "{text}");
        }
        for text in ["size=1G", "size=1GiB", "size=1gib", "1g"] {
            assert_eq!(memory(text.as_ref()), Ok(1 << 30), "{text}");
        }
    }

    #[test]
    fn share_takes_any_name_and_a_last_word_for_its_access() {
        for (text, path, readonly) in [
            ("a", "a", false),
            ("a,b, RO", "a,b", true),
            ("a=b,rw", "a=b", false),
            ("ro", "ro", false),
            ("a,readonly=on", "a", true),
        ] {
            assert_eq!(share(text.as_ref()), Ok((path.into(), readonly)));
        }
        assert!(share(",ro".as_ref()).is_err());
    }

    #[test]
    fn user_network_takes_lists_of_ports_and_a_tap_may_have_its_name() {
        let ports =
            net("User,tcp=80,8080:81,udp=[0.0.0.0:5353:53]".as_ref()).unwrap().user.unwrap();
        let shown: Vec<_> = ports.iter().map(ToString::to_string).collect();
        assert_eq!(shown, ["tcp=127.0.0.1:80:80", "tcp=127.0.0.1:8080:81", "udp=0.0.0.0:5353:53"]);
        assert_eq!(net("tap=user".as_ref()), Ok(Net::new("user")));
        for text in
            ["user,tcp=", "user,tcp=0", "user,tcp=70000", "user,tcp=host:1:2", "tap=a,tcp=80"]
        {
            assert!(net(text.as_ref()).is_err(), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in [
            "",
            "size=",
            "size=M",
            "size=-1G",
            "size=1X",
            "size=1.2.3G",
            "size=1,5G",
            "size=99999999999T",
            "size=１G",
            "sze=1G",
        ] {
            assert!(memory(text.as_ref()).is_err(), "{text}");
        }
    }

    #[test]
    fn event_lists_may_be_bracketed_or_run_on() {
        let bracketed = pmu("deny=[cycles,r01c4],mode=direct".as_ref()).unwrap();
        assert!(bracketed.deny.is_some() && bracketed.request.is_some());
        for text in [
            "mode=direct,deny=cycles,0x1c4",
            "direct,deny=cpu-cycles:r1c4",
            "deny=cycles+r01C4,mode=direct",
        ] {
            assert_eq!(pmu(text.as_ref()).as_ref(), Ok(&bracketed), "{text}");
        }
        for text in
            ["deny=", "deny=cycels", "allow=r10000", "mode=direct,deferred", "lbr=2", "scope=host"]
        {
            assert!(pmu(text.as_ref()).is_err(), "{text}");
        }
    }

    #[test]
    fn devices_are_spelt_as_in_cloud_hypervisor() {
        assert!(disk("path=a.img,readonly=on".as_ref()).unwrap().readonly);
        assert_eq!(disk("a,b.img".as_ref()), Ok(Disk::new("a,b.img")));
        assert_eq!(
            net("tap=t0,mac=02:00:00:00:0A:ff".as_ref()).unwrap().mac,
            Some([2, 0, 0, 0, 10, 255])
        );
        for text in
            ["tap=", "mac=02:00:00:00:00:01", "t0,mac=2:0:0:0:0:1", "t0,mac=01:00:00:00:00:01"]
        {
            assert!(net(text.as_ref()).is_err(), "{text}");
        }
    }

    #[test]
    fn case_and_the_spelling_of_a_switch_do_not_matter() {
        let clean = pmu("mode=direct,lbr=on,scope=domain".as_ref());
        for text in ["Mode=Direct, LBR=yes, scope=Domain,", "DIRECT,lbr=1,scope=domain"] {
            assert_eq!(pmu(text.as_ref()), clean, "{text}");
        }
        assert_eq!(
            ["on", "True", "no"].map(|text| seccomp(text).unwrap()),
            [Seccomp::On, Seccomp::On, Seccomp::Off]
        );
        for text in ["p,period=5M", "p,period=5,000,000", "p,period=5_000k"] {
            assert_eq!(profile(text.as_ref()).unwrap().period, 5_000_000, "{text}");
        }
        assert!(profile("p,period=2,5M".as_ref()).is_err());
    }

    #[test]
    fn paths_may_hold_equals_signs_and_any_bytes() {
        let folder = |text: &[u8]| profile(OsStr::from_bytes(text)).map(|profile| profile.folder);
        for name in [&b"n=4"[..], b"runs/n=4,m/k=5", b"caf\xe9"] {
            let expected = Ok(OsStr::from_bytes(name).into());
            assert_eq!(folder(&[name, b",delegation=full"].concat()), expected);
            assert_eq!(folder(&[b"path=", name].concat()), expected);
        }
        assert!(folder(b"p,perod=5").unwrap_err().contains("period="));
    }

    #[test]
    fn settings_of_cloud_hypervisor_change_nothing_or_are_refused_by_name() {
        assert_eq!(memory("size=1G,shared=on,hugepages=off".as_ref()), Ok(1 << 30));
        assert_eq!(cpus("boot=2,max=4,topology=1:4:1:1".as_ref()), cpus("2".as_ref()));
        assert_eq!(disk("path=a,direct=off,image_type=raw".as_ref()), Ok(Disk::new("a")));
        assert_eq!(net("tap=t0,mac=,ip=,mask=".as_ref()), Ok(Net::new("t0")));
        for (refusal, words) in [
            (memory("size=1G,hugepages=on".as_ref()).err(), ["hugepages=on", "transparent"]),
            (cpus("boot=4,topology=2:2:1:1".as_ref()).err(), ["topology=", "leave it out"]),
            (disk("path=a,direct=on".as_ref()).err(), ["direct=on", "page cache"]),
            (net("tap=,mac=,ip=,mask=".as_ref()).err(), ["tap", "ip tuntap add"]),
            (net("tap=t0,ip=10.0.0.1".as_ref()).err(), ["ip=10.0.0.1", "ip address add"]),
            (serial("pty".as_ref()).err(), ["pty", "socket="]),
        ] {
            assert!(
                words.iter().all(|word| refusal.as_ref().unwrap().contains(word)),
                "{refusal:?}"
            );
        }
    }
}
