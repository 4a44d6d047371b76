//! The values of options: one `key=value,key=value` grammar, and sizes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use vmm::MacAddress;
use vmm_passthrough::{Delegation, Disk, Energy, Net, Profile, Restore, Seccomp, Serial, Tracer};
use vpmu_core::{Event, EventFilter, Request, Scope};

type Result<T> = std::result::Result<T, String>;

/// The size of glibc's `cpu_set_t`.
const MAX_HOST_CPUS: usize = 1024;

/// Splits at the commas that are not inside brackets.
fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0_usize;
    let is_separator = move |letter| {
        match letter {
            '[' => depth += 1,
            ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        letter == ',' && depth == 0
    };
    text.split(is_separator).map(str::trim)
}

/// The values of `keys`, in their order. Words with no key continue the list before them, or at the
/// start are the first key's value.
fn settings<const N: usize>(text: &str, keys: [&str; N]) -> Result<[Option<String>; N]> {
    let mut values = [const { None::<String> }; N];
    let mut current = 0;
    for setting in split_list(text) {
        let Some((key, value)) = setting.split_once('=') else {
            let list = values[current].take();
            values[current] = Some(list.map_or(setting.into(), |list| format!("{list},{setting}")));
            continue;
        };
        current = keys.iter().position(|&known| known == key.trim()).ok_or_else(|| {
            format!("{key:?} is not a setting of this option: use {}=", keys.join("= or "))
        })?;
        if values[current].replace(value.trim().into()).is_some() {
            return Err(format!("{key}= is given twice: leave one out"));
        }
    }
    Ok(values)
}

fn size(text: &str) -> Result<u64> {
    let invalid = || format!("{text:?} is not a size: write it as 512M, 1G or 1GiB");
    let (number, unit) = text.split_at(
        text.find(|letter: char| !letter.is_ascii_digit() && letter != '.').unwrap_or(text.len()),
    );
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(invalid()),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| invalid())?;
    let divisor = u32::try_from(fraction.len())
        .ok()
        .and_then(|places| 10_u128.checked_pow(places))
        .ok_or_else(invalid)?;
    ((u128::from(digits) << shift) / divisor)
        .try_into()
        .map_err(|_| format!("{text:?} is too large"))
}

/// A setting that is off unless it is given.
fn switch(key: &str, value: Option<&str>) -> Result<bool> {
    match value {
        Some("on" | "true") => Ok(true),
        Some("off" | "false") | None => Ok(false),
        Some(other) => Err(format!("{key}= cannot be {other:?}: use on or off")),
    }
}

pub fn memory(text: &str) -> Result<u64> {
    let [value] = settings(text, ["size"])?;
    size(&value.unwrap_or_default())
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pmu {
    pub request: Option<Request>,
    pub scope: Option<Scope>,
    pub lbr: Option<bool>,
    pub filter: Option<EventFilter>,
}

pub fn pmu(text: &str) -> Result<Pmu> {
    let [mode, scope, lbr, allow, deny] =
        settings(text, ["mode", "scope", "lbr", "allow", "deny"])?;
    let scope = match scope.as_deref() {
        None => None,
        Some("guest") => Some(Scope::Guest),
        Some("domain") => Some(Scope::Domain),
        Some(other) => return Err(format!("{other:?} is not a scope: use guest or domain")),
    };
    let lbr = lbr.map(|lbr| switch("lbr", Some(&lbr))).transpose()?;
    let request =
        mode.map(|mode| mode.parse::<Request>()).transpose().map_err(|error| error.to_string())?;
    let (allow, deny) =
        (allow.as_deref().map(events).transpose()?, deny.as_deref().map(events).transpose()?);
    let filter = (allow.is_some() || deny.is_some())
        .then(|| EventFilter::new(allow.as_deref(), &deny.unwrap_or_default()));
    Ok(Pmu { request, scope, lbr, filter: filter.transpose().map_err(|error| error.to_string())? })
}

fn events(list: &str) -> Result<Vec<Event>> {
    let names = list.trim_start_matches('[').trim_end_matches(']').split([',', ':', '+']);
    names.map(|name| name.trim().parse::<Event>().map_err(|error| error.to_string())).collect()
}

fn required(key: &str, value: Option<String>) -> Result<String> {
    value.filter(|value| !value.is_empty()).ok_or_else(|| format!("it needs {key}="))
}

pub fn disk(text: &str) -> Result<Disk> {
    let [path, readonly] = settings(text, ["path", "readonly"])?;
    let mut disk = Disk::new(required("path", path)?);
    disk.readonly = switch("readonly", readonly.as_deref())?;
    Ok(disk)
}

pub fn net(text: &str) -> Result<Net> {
    let [tap, mac] = settings(text, ["tap", "mac"])?;
    let mut net = Net::new(required("tap", tap)?);
    net.mac = mac.map(|text| text.parse::<MacAddress>()).transpose()?.map(|address| address.0);
    Ok(net)
}

pub fn rng(text: &str) -> Result<PathBuf> {
    let [source] = settings(text, ["src"])?;
    required("src", source).map(Into::into)
}

pub fn api_socket(text: &str) -> Result<PathBuf> {
    let [path] = settings(text, ["path"])?;
    required("path", path).map(Into::into)
}

pub fn restore(text: &str) -> Result<Restore> {
    let [url, resume] = settings(text, ["source_url", "resume"])?;
    let mut restore = Restore::from_url(&required("source_url", url)?)
        .map_err(|error| format!("{error}: write it as source_url=file:///path/to/folder"))?;
    restore.resume = switch("resume", resume.as_deref())?;
    Ok(restore)
}

pub fn profile(text: &str) -> Result<Profile> {
    let [path, period, delegation] = settings(text, ["path", "period", "delegation"])?;
    let mut profile = Profile::new(required("path", path)?);
    if let Some(period) = period {
        profile.period =
            period.parse().map_err(|_| format!("{period:?} is not a number of cycles"))?;
    }
    profile.delegation = match delegation.as_deref() {
        None => None,
        Some("interpretation") => Some(Delegation::Interpretation),
        Some("full") => Some(Delegation::Full),
        Some(other) => {
            return Err(format!("delegation= cannot be {other:?}: use interpretation or full"));
        }
    };
    Ok(profile)
}

fn duration(text: &str) -> Result<Duration> {
    let (number, unit) =
        text.strip_suffix("ms").map_or((text.trim_end_matches('s'), 1.0), |number| (number, 1e-3));
    let seconds = number.trim().parse::<f64>().ok().map(|number| number * unit);
    (seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .ok_or_else(|| format!("{text:?} is not a length of time: write it as 100ms or 5s"))
}

pub fn energy(text: &str) -> Result<Energy> {
    let [tracer, out, interval, vm, idle, guest] =
        settings(text, ["tracer", "out", "interval", "vm", "idle", "guest"])?;
    let mut energy = Energy::default();
    energy.tracer = match tracer.as_deref() {
        None | Some("auto") => Tracer::Auto,
        Some("cr3") => Tracer::Cr3,
        Some("pt") => Tracer::Pt,
        Some(other) => return Err(format!("{other:?} is not a tracer: use cr3, pt or auto")),
    };
    let watts = |text: String| {
        text.trim_end_matches('W').parse().map_err(|_| format!("{text:?} is not a number of watts"))
    };
    energy.interval = interval.as_deref().map_or(Ok(energy.interval), duration)?;
    energy.idle_watts = idle.map(watts).transpose()?;
    energy.tells_guest = switch("guest", guest.as_deref())?;
    (energy.out, energy.vm) = (out.map(Into::into), vm);
    Ok(energy)
}

pub fn seccomp(text: &str) -> Result<Seccomp> {
    match text {
        "true" => Ok(Seccomp::On),
        "log" => Ok(Seccomp::Log),
        "false" => Ok(Seccomp::Off),
        _ => Err("use true, false or log".into()),
    }
}

pub fn serial(text: &str) -> Result<Serial> {
    match (text, text.split_once('=').filter(|(_, path)| !path.is_empty())) {
        ("tty", _) => Ok(Serial::Tty),
        ("null", _) => Ok(Serial::Null),
        ("off", _) => Ok(Serial::Off),
        (_, Some(("file", path))) => Ok(Serial::File(path.into())),
        (_, Some(("socket", path))) => Ok(Serial::Socket(path.into())),
        _ => Err("use tty, null, off, file=FILE or socket=FILE".into()),
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cpus {
    pub boot: Option<u32>,
    pub affinity: BTreeMap<u32, Vec<usize>>,
}

pub fn cpus(text: &str) -> Result<Cpus> {
    let [boot, affinity] = settings(text, ["boot", "affinity"])?;
    let boot =
        boot.map(|count| count.parse().map_err(|_| format!("{count:?} is not a number of vCPUs")));
    let affinity = affinity.map(|list| {
        parse_affinity(&list).ok_or_else(|| format!("{list:?} is not an affinity: write it as [0@[2],1@[3-5]], with CPUs below {MAX_HOST_CPUS}"))
    });
    Ok(Cpus { boot: boot.transpose()?, affinity: affinity.transpose()?.unwrap_or_default() })
}

fn bracketed_list(text: &str) -> Option<impl Iterator<Item = &str>> {
    Some(split_list(text.strip_prefix('[')?.strip_suffix(']')?))
}

fn parse_affinity(text: &str) -> Option<BTreeMap<u32, Vec<usize>>> {
    let mut affinity = BTreeMap::<u32, Vec<usize>>::new();
    for entry in bracketed_list(text)? {
        let (vcpu, host_cpus) = entry.split_once('@')?;
        for range in bracketed_list(host_cpus)? {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
                .filter(|range| !range.is_empty() && *range.end() < MAX_HOST_CPUS)?;
            affinity.entry(vcpu.parse().ok()?).or_default().extend(range);
        }
    }
    Some(affinity)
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
            assert_eq!(memory(text), Ok(512 << 20), "{text}");
        }
        for text in ["size=1G", "size=1GiB", "size=1gib", "1g"] {
            assert_eq!(memory(text), Ok(1 << 30), "{text}");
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
            assert!(memory(text).is_err(), "{text}");
        }
    }

    #[test]
    fn event_lists_may_be_bracketed_or_run_on() {
        let bracketed = pmu("deny=[cycles,r01c4],mode=direct").unwrap();
        assert!(bracketed.filter.is_some() && bracketed.request.is_some());
        for text in [
            "mode=direct,deny=cycles,0x1c4",
            "direct,deny=cpu-cycles:r1c4",
            "deny=cycles+r01C4,mode=direct",
        ] {
            assert_eq!(pmu(text).as_ref(), Ok(&bracketed), "{text}");
        }
        for text in
            ["deny=", "deny=cycels", "allow=r10000", "mode=direct,deferred", "lbr=1", "scope=host"]
        {
            assert!(pmu(text).is_err(), "{text}");
        }
    }

    #[test]
    fn devices_are_spelt_as_in_cloud_hypervisor() {
        assert!(disk("path=a.img,readonly=on").unwrap().readonly);
        assert_eq!(disk("a,b.img"), Ok(Disk::new("a,b.img")));
        assert_eq!(net("tap=t0,mac=02:00:00:00:0A:ff").unwrap().mac, Some([2, 0, 0, 0, 10, 255]));
        for text in
            ["tap=", "mac=02:00:00:00:00:01", "t0,mac=2:0:0:0:0:1", "t0,mac=01:00:00:00:00:01"]
        {
            assert!(net(text).is_err(), "{text}");
        }
    }

    #[test]
    fn affinity_is_spelt_as_in_cloud_hypervisor() {
        let expected =
            Cpus { boot: Some(2), affinity: [(0, vec![0, 2]), (1, vec![3, 4, 5])].into() };
        assert_eq!(cpus("affinity=[0@[0,2],1@[3-5]],boot=2"), Ok(expected));
        for text in [
            "affinity=0@1",
            "affinity=[0@[]]",
            "affinity=[0@[5-3]]",
            "affinity=[0@[0-99999999999]]",
            "boot=1,boot=2",
            "boot=two",
        ] {
            assert!(cpus(text).is_err(), "{text}");
        }
    }
}
