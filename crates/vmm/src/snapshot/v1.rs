//! Brings the state of a version 1 snapshot up to date.

use std::path::PathBuf;

use serde::Deserialize;
use vpmu_core::{EventFilter, Mode, Request, Scope};

use crate::config::{Command, Config, Disk, Net, Serial, VmConfig};

/// Version 1 has this in place of a `VmConfig`. It does not say what the guest booted from.
#[derive(Deserialize)]
pub struct Hardware {
    cpus: u32,
    memory: u64,
    disks: Vec<Disk>,
    nets: Vec<Net>,
    rng: Option<PathBuf>,
    has_console: bool,
    test_devices: bool,
    /// Present if the guest runs a command.
    copy_out: Option<Vec<PathBuf>>,
    pmu_mode: Mode,
    pmu_scope: Scope,
    pmu_lbr: bool,
    pmu_filter: Option<EventFilter>,
}

impl From<Hardware> for VmConfig {
    fn from(hardware: Hardware) -> Self {
        let options = Config {
            cpus: Some(hardware.cpus),
            memory: Some(hardware.memory),
            disks: hardware.disks,
            nets: hardware.nets,
            rng: hardware.rng,
            serial: (!hardware.has_console).then_some(Serial::Off),
            test_devices: hardware.test_devices,
            command: hardware
                .copy_out
                .map(|copy_out| Command { copy_out, ..Command::new("", [""; 0]) }),
            pmu: Some(Request::Exactly(hardware.pmu_mode)),
            pmu_scope: Some(hardware.pmu_scope),
            pmu_lbr: Some(hardware.pmu_lbr),
            pmu_filter: hardware.pmu_filter,
            ..Config::default()
        };
        options.vm_config()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_field_of_version_1_arrives() {
        let stored = r#"{"cpus":2,"memory":8192,"disks":[{"path":"/a","readonly":true}],"nets":[{"tap":"t0","mac":[2,0,0,0,10,255]}],
            "rng":"/r","has_console":true,"test_devices":true,"copy_out":["/out"],"pmu_mode":"direct","pmu_scope":"domain",
            "pmu_lbr":true,"pmu_filter":{"allows":true,"events":[192,16686]}}"#;
        let config = VmConfig::from(serde_json::from_str::<Hardware>(stored).unwrap());
        let expected = json!({
            "cpus": {"boot_vcpus": 2, "max_vcpus": 2, "affinity": []},
            "memory": {"size": 8192},
            "payload": {"kernel": null, "initramfs": null, "cmdline": ""},
            "disks": [{"path": "/a", "readonly": true, "id": null}],
            "net": [{"tap": "t0", "mac": "02:00:00:00:0a:ff", "id": null}],
            "rng": {"src": "/r"},
            "serial": {"mode": "Null", "file": null, "socket": null},
            "pmu": {"mode": "direct", "scope": "domain", "lbr": true, "allow": ["r00c0", "r412e"]},
            "test_devices": true,
            "command": {"copy_out": ["/out"]},
        });
        assert_eq!(json!(config), expected);
    }
}
